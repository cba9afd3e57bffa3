"""Freezes a run's code and settings, and submits jobs that run them."""

import re
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from ...run.directory import RunDirectory
from ...run.errors import UserError
from ...run.frozen import FrozenRun, Origin
from ...run.journal.reading import read_state
from ...run.settings import Settings
from ...run.settings.stored import BATCH_SCRIPT
from ...run.system.files import is_there, write_atomically
from ...run.system.logs import log
from ...run.text import natural_order
from ..scheduler import Exclusions
from ..topology.hostlist import compress, expand
from .batch_script import batch_script, resize_script, sbatch_options, spare_script
from .commands import SlurmRefused, call, call_once, retry
from .queue import SPARE_SCRIPT, jobs_from
from .resizing import RESIZE_SCRIPT, NodeRange, Resizer, is_adjustable
from .site import SiteConfig, boot_times, node_lines

_TOO_FEW = re.compile("node configuration is not available|node not available|node count", re.I)
_START = re.compile(r"to start at (\d+) ")
# The job that is running counts towards such a limit, and will not once it has ended.
_OVER_THE_LIMIT = re.compile("MaxSubmit|GrpSubmit", re.I)
_UNKNOWN_NODE = re.compile("invalid node name", re.I)


class TooFewNodes(SlurmRefused):
    """The exclusions leave fewer nodes than the run needs."""


class _Options(msgspec.Struct):
    """The content of a submission's options.json."""

    sbatch: list[str]
    version: Literal[1] = 1


def is_too_few(refusal: str) -> bool:
    """Whether sbatch has refused a job because the cluster lacks the nodes for it."""
    return bool(_TOO_FEW.search(refusal))


def note_queued(run: RunDirectory, job: str) -> None:
    """Records the job that the run waits for, which `outlast status` reads."""
    record = {"version": 1, "job": job, "time": time.time(), "run": str(run.root)}
    content = msgspec.json.encode(record)
    run.journal.mkdir(exist_ok=True)
    write_atomically(run.submitted_job, content + b"\n")


@dataclass(frozen=True)
class Submission(FrozenRun):
    """A folder with code, settings and a batch script, shared by the jobs of one chain.

    They are frozen so that nothing which the user edits or upgrades later changes a queued job.
    """

    @classmethod
    def all_of(cls, run: RunDirectory) -> list["Submission"]:
        """Lists a run's submissions, oldest first."""
        return list(map(cls, run.submissions()))

    @property
    def script(self) -> Path:
        return self.folder / BATCH_SCRIPT

    def newest(self) -> "Submission":
        """Gives what the next job should run: this, or what `restart` or `submit` has put after it.

        The journal alone says which, so a supervisor, a sentinel and that job itself all agree.
        """
        run = RunDirectory(self.folder.parents[1])
        number = read_state(run.journal).newest_submission or 0
        newest = Submission.numbered(run, number)
        return newest if number > self.number and is_there(newest.script) else self

    def needs_another_job_than(self, other: "Submission") -> bool:
        """Whether a job that was queued for `other` would have other nodes, limits or set-up."""
        mine, theirs = self.read_known_settings(), other.read_known_settings()
        return mine.slurm != theirs.slurm or self.frozen_options() != other.frozen_options()

    def refuse_if_sbatch_would(self, exclude: Exclusions) -> None:
        """Raises UserError if no job of this submission could be queued, now or later."""
        refusal = self._refusal(self.exclusion(exclude))
        if refusal and not _OVER_THE_LIMIT.search(refusal):
            raise UserError(refusal)

    def render(self, settings: Settings, script: Sequence[str]) -> str:
        """Gives the batch script, and writes nothing."""
        return batch_script(settings, script, self._options_for(settings), self.folder)

    def _fill(self, settings: Settings, origin: Origin) -> None:
        """Adds all that a job needs."""
        super()._fill(settings, origin)
        slurm = settings.slurm.model_copy(update={"python": settings.slurm.python or origin.python})
        settings = settings.model_copy(update={"slurm": slurm})
        files = {
            "options.json": msgspec.json.encode(_Options(self._options_for(settings))).decode(),
            BATCH_SCRIPT: self.render(settings, origin.script),
            RESIZE_SCRIPT: resize_script(settings, self.folder),
            SPARE_SCRIPT: spare_script(settings, self.folder),
        }
        # These may hold tokens: in slurm.setup, slurm.options or a script's arguments.
        for name, text in files.items():
            write_atomically(self.folder / name, text.encode(), private=True)

    def exclusion(self, exclude: Exclusions) -> str:
        """Gives a value for sbatch's --exclude, with which the job can still start."""
        if exclude.identified_at:
            exclude = exclude.without_rebooted(boot_times())
        strict = self._with_the_users_own(exclude.nodes)
        if not exclude.avoided or not self._leaves_too_few(strict):
            return strict
        log.warning(
            f"too few nodes would be left without {compress(sorted(exclude.avoided))}, "
            "whose faults may be over. The next job may use those that pass their checks"
        )
        return self._with_the_users_own(exclude.unfit)

    def submit(
        self,
        exclude: Exclusions,
        *options: str,
        besides: Collection[str] = (),
        full_size: bool = False,
    ) -> str:
        """Leaves the run with exactly one job, `besides` these, and gives its id.

        A `full_size` job starts only with all the nodes that train, and gets no resizer.
        """
        # On the command line too, where SBATCH_* variables cannot override them.
        command = ["sbatch", "--parsable", *self.frozen_options(), *options]
        if excluded := self.exclusion(exclude):
            command.append(f"--exclude={excluded}")
        settings = self.read_known_settings()
        site = SiteConfig.ask(settings.slurm.chosen_partition) if is_adjustable(settings) else None
        if site and full_size:
            command.append(f"--nodes={_full_size(settings, site)}")
        elif site and site.has_blocks:
            command.append(f"--nodes={self._largest_size(settings, excluded)}")

        def others() -> list[str]:
            return [j["JobID"] for j in jobs_from(self.folder.parent) if j["JobID"] not in besides]

        def submit_unless_done() -> str:  # an sbatch that timed out may have been heard
            if found := others():
                return found[0]
            return call_once(*command, str(self.script)).split()[-1].partition(";")[0]

        try:
            job = retry(submit_unless_done)
        except SlurmRefused as error:
            if excluded and is_too_few(str(error)):
                hint = "`outlast nodes` says why, and `outlast nodes forgive` takes one back"
                raise TooFewNodes(f"{error}. It leaves out {excluded}: {hint}") from None
            raise
        first, *duplicates = others() or [job]
        if duplicates:
            call("scancel", *duplicates)
        if site and (site.has_blocks or site.has_quotas) and not full_size:
            Resizer(settings, self.folder, first, site).queue(*options)
        return first

    def resizer(self, job: str) -> Resizer:
        """Gives the resizer of a waiting job."""
        settings = self.read_settings()
        return Resizer(settings, self.folder, job, SiteConfig.ask(settings.slurm.chosen_partition))

    def estimate_start(self, excluded: str, *options: str) -> float | None:
        """Gives the Unix time at which Slurm expects this job to start, if it says.

        Raises `SlurmRefused` if sbatch would refuse the job.
        """
        without = [f"--exclude={excluded}"] if excluded else []
        command = "sbatch", "--test-only", *self.frozen_options(), *without, *options
        found = _START.search(retry(lambda: call_once(*command, str(self.script), errors=True)))
        return float(found[1]) if found else None

    def scontrol_changes(self, exclude: Exclusions, resized: bool) -> list[str]:
        """Gives what scontrol must change in a waiting job, for it to start without these nodes.

        `resized` says whether the job has a resizer, which can lower its size later.
        """
        excluded = self.exclusion(exclude)
        settings = self.read_known_settings()
        changes = [f"ExcNodeList={excluded}"]
        if is_adjustable(settings) and SiteConfig.ask(settings.slurm.chosen_partition).has_blocks:
            if resized:
                count = self._largest_size(settings, excluded)
                changes.append(f"NumNodes={count}-{count}")
            else:
                nodes = NodeRange.of(settings)
                changes.append(f"NumNodes={nodes.least}-{nodes.most}")
        return changes

    def _largest_size(self, settings: Settings, excluded: str) -> int:
        def fits(count: int) -> bool:
            return self._refusal(excluded, f"--nodes={count}") is None

        return NodeRange.of(settings).largest(fits)

    def _with_the_users_own(self, nodes: Collection[str]) -> str:
        """Gives a hostlist of these nodes, and of those that `slurm.options` excludes."""
        chosen = [
            node
            for option in self.frozen_options()
            if option.startswith("--exclude=")
            for node in expand(option.partition("=")[2])
        ]
        return compress(sorted(self._known(sorted(nodes)).union(chosen), key=natural_order))

    def _known(self, nodes: Sequence[str]) -> set[str]:
        """Leaves out the names of nodes that are gone, which sbatch would refuse."""
        listed = node_lines("T") if nodes else []
        if listed is None:  # then only sbatch can tell, and only of one name at a time
            return {node for node in nodes if not _UNKNOWN_NODE.search(self._refusal(node) or "")}
        return dict(listed).keys() & set(nodes)

    def _leaves_too_few(self, excluded: str) -> bool:
        return is_too_few(self._refusal(excluded) or "")

    def _refusal(self, excluded: str, *options: str) -> str | None:
        """Gives why sbatch would refuse this job, or None if it would take it.

        Only Slurm can tell, with its constraints, reservations and nodes that are down.
        """
        try:
            self.estimate_start(excluded, *options)
        except SlurmRefused as error:
            return str(error)
        return None

    def _options_for(self, settings: Settings) -> list[str]:
        return sbatch_options(settings, self.folder.parent, str(NodeRange.of(settings)))

    def frozen_options(self) -> list[str]:
        """Gives sbatch's options for the jobs that train."""
        content = (self.folder / "options.json").read_bytes()
        return msgspec.json.decode(content, type=_Options).sbatch


def _full_size(settings: Settings, site: SiteConfig) -> str:
    """Gives a value for --nodes, with spares only where they cannot keep the job waiting."""
    sizes = NodeRange.of(settings)
    full = sizes.rounded_up(sizes.full)
    return str(full) if site.has_blocks or site.has_quotas else f"{full}-{max(sizes.most, full)}"
