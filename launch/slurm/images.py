"""Runs an agent inside the user's image: one container per node, for as long as the job lasts."""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...run.errors import UserError
from ...run.runtime.mounts import FORWARDED, hub_cache, mounts
from ...run.settings import Settings
from ...run.system.logs import log

# NVIDIA's images choose NCCL's network plugin and CUDA's libraries in a file that only bash reads.
_THROUGH_BASH = ("bash", "-c", 'exec "$@"', "bash")
_DOCKER_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_ONLY_APPTAINER = ("library://", "oras://", "shub://")


def check_image(settings: Settings) -> None:
    """Refuses an image file that is missing, and folders that a container could not mount."""
    image = settings.slurm.image
    if image is None:
        return
    if not _is_remote(image) and not Path(image).exists():
        raise UserError(f"slurm.image={image}: there is no such file")
    mounts(settings, ())


def fetch_image(settings: Settings, folder: Path) -> Settings:
    """Saves a registry's image as a file in `folder`, and gives settings that name the file.

    So the run keeps its image even if the tag moves on.
    """
    image = settings.slurm.image
    if image is None or not _is_remote(image):
        return settings
    apptainer = _uses_apptainer(settings)
    architecture = settings.slurm.architecture
    name = hashlib.sha256(f"{image}{architecture or ''}".encode()).hexdigest()[:16]
    file = folder / f"image-{name}.{'sif' if apptainer else 'sqsh'}"
    fetch = _fetch_command(apptainer, architecture)
    if not file.exists():
        if not shutil.which(fetch[0]):
            log.warning(f"{fetch[0]} is not here, so every node of every job will pull {image}")
            return settings
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            partial = Path(scratch) / file.name
            done = subprocess.run([*fetch, partial, _uri(image)])
            if done.returncode or not partial.exists():
                raise UserError(f"slurm.image={image}: `{' '.join(fetch[:2])}` could not fetch it")
            partial.replace(file)
    slurm = settings.slurm.model_copy(update={"image": str(file)})
    return settings.model_copy(update={"slurm": slurm})


def python_command(
    settings: Settings, script: Sequence[str], code: Path
) -> tuple[list[str], list[str]]:
    """Gives options for srun, and the command that starts Python, in the image if there is one."""
    image = settings.slurm.image
    if image is None:
        return [], [sys.executable]
    # The image's own variables win over the job's, so these are set again inside.
    variables = [f"{name}={value}" for name, value in os.environ.items() if FORWARDED.match(name)]
    variables += [f"PYTHONPATH={code}", "PYTHONNOUSERSITE=1"]
    if cache := hub_cache(settings):
        variables.append(f"HF_HUB_CACHE={cache}")  # the container may have another home folder
    python = [*_THROUGH_BASH, "env", *variables, "python3"]
    bound = ",".join(mounts(settings, script))
    remote = _is_remote(image)
    # Pyxis takes a path that does not begin with a slash or a dot for a registry's image.
    image = image if remote else str(Path(image).absolute())
    if _uses_apptainer(settings):
        apptainer = ["apptainer", "exec", "--nv", f"--bind={bound}", f"--pwd={Path.cwd()}"]
        return [], [*apptainer, _uri(image) if remote else image, *python]
    values = {"image": image.removeprefix("docker://"), "mounts": bound, "workdir": Path.cwd()}
    return [f"--container-{name}={value}" for name, value in values.items()], python


def _fetch_command(apptainer: bool, architecture: str | None) -> list[str]:
    """Gives the command that saves an image, less the file and the image's URI."""
    if apptainer:
        arch = ["--arch", _DOCKER_ARCHITECTURES[architecture]] if architecture else []
        return ["apptainer", "pull", *arch]
    arch = ["--arch", architecture] if architecture else []
    return ["enroot", "import", *arch, "--output"]


def _uses_apptainer(settings: Settings) -> bool:
    runtime = settings.slurm.runtime
    image = settings.slurm.image or ""
    if runtime == "auto":
        return image.endswith(".sif") or image.startswith(_ONLY_APPTAINER)
    return runtime == "apptainer"


def _is_remote(image: str) -> bool:
    """Whether this names an image in a registry, and not a file."""
    like_a_file = image.startswith(("/", ".")) or image.endswith((".sif", ".sqsh"))
    return "://" in image or not (like_a_file or Path(image).exists())


def _uri(image: str) -> str:
    return image if "://" in image else f"docker://{image}"
