import tomllib
from pathlib import Path

from support.in_process import outlast

ROOT = Path(__file__).parents[2]


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert outlast("--version").stdout == f"outlast {version}\n"


def test_path_finds_each_file_that_it_lists():
    names = outlast("path").stdout.split()
    assert {"slurm/burn-in.sbatch", "configs/llama3-30b.yaml"} <= set(names)
    for name in names:
        assert Path(outlast("path", name).stdout.strip()).samefile(ROOT / name)


def test_path_answers_an_unknown_name_with_the_known_ones():
    done = outlast("path", "../pyproject.toml", status=2)
    assert done.stdout == "" and "slurm/train.sbatch" in done.stderr
