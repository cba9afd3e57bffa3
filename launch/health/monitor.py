"""Watches one node: samples it within time limits, judges the samples, and says what is new."""

import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ...run.settings.health import Health
from ...run.system.commands import GRACE_SECONDS
from ...run.system.timeouts import TimeLimit
from ..xid import Xid
from . import dcgm, gpu_rules, host, infiniband
from .findings import GpuSummary, HealthFinding, unchecked
from .gpus import NVML_SECONDS, GpuSample, GpuSampler
from .infiniband import PortSample
from .trends import WINDOW_SECONDS, Series, extended

SHARED_MEMORY = Path("/dev/shm")
_ONLY_BEFORE_A_LAUNCH = ("leftover_processes", "script")


def longest_check_seconds(settings: Health, folders: int = 1) -> float:
    """Gives how long `HealthMonitor.check` takes if all that it calls is stuck."""
    programs = dcgm.SECONDS_BY_LEVEL[settings.dcgm_level] + settings.script_seconds
    # The six are NVML twice, the kernel log, InfiniBand, scratch space and shared memory.
    return (6 + folders) * NVML_SECONDS + programs + 4 * GRACE_SECONDS


class HealthMonitor:
    """Keeps a node's recent samples, and remembers which findings it has already reported.

    `check` and `poll` block, but never for ever, and any thread may call them. `gpus` is how many
    are expected: with none, the hardware is not looked at. `folders` are those that the run writes
    to, whose trouble is never blamed on the node.
    """

    def __init__(
        self,
        settings: Health,
        gpus: int,
        folders: Sequence[Path] = (),
        *,
        call_seconds: float = NVML_SECONDS,
        infiniband_root: Path = infiniband.SYSFS,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.reading: GpuSummary | None = None
        """The GPUs at the last check or poll, or None if it could read none."""
        self.port_rates: list[float] | None = None
        """The active compute ports' rates in Gb/s, or None unless the ports are this job's."""
        self._settings = settings
        self._expected_gpus = gpus
        self._folders = folders
        self._call_seconds = call_seconds
        self._infiniband_root = infiniband_root
        self._clock = clock
        self._sampler = GpuSampler()
        self._kernel_log = host.KernelLog(Path(settings.kernel_log))
        self._gpus: dict[int, Series[GpuSample]] = {}
        self._ports: dict[str, Series[PortSample]] = {}
        self._fastest_ports: dict[str, PortSample] = {}
        # By topic, the reported findings that are to be withdrawn when they no longer show.
        self._clearable: dict[object, HealthFinding] = {}
        self._fatal_events: dict[object, HealthFinding] = {}
        self._last_seen: dict[object, float] = {}
        self._time_limits: dict[str, TimeLimit] = {}
        self._lock = threading.Lock()

    def check(
        self, own_pids: Collection[int] = (), *, diagnostics: bool = True
    ) -> list[HealthFinding]:
        """Gives every reason to swap or exclude the node before a launch, and the new warnings.

        `diagnostics=False` leaves out dcgmi, which takes minutes and needs idle GPUs.
        """
        settings = self._settings
        found = []
        if self._expected_gpus:
            found += self._sample_hardware()
            found += self._guarded(
                "nvml", lambda: gpu_rules.judge_processes(self._sampler.processes(), own_pids)
            )
        found += self._sample_disks()
        if self._expected_gpus and settings.dcgm_level and diagnostics:
            only = None if self._whole_machine() else list(self._gpus)
            found += dcgm.run_dcgm(settings.dcgm_level, only)
        if settings.script:
            found += host.run_site_check(settings.script, settings.script_seconds)
        return self._report(found, repeat_standing=True) + self._cleared(found, unpolled=())

    def poll(self) -> list[HealthFinding]:
        """Samples the node while it trains. Gives only what is new, and what has cleared."""
        found = self._sample_hardware() if self._expected_gpus else []
        found += self._sample_disks()
        news = self._report(found, repeat_standing=False)
        return news + self._cleared(found, unpolled=_ONLY_BEFORE_A_LAUNCH)

    def earlier_errors(self) -> list[HealthFinding]:
        """Gives the fatal Xids that were logged before the first `check`, which must come first.

        They are only warnings, since a reset may have followed them.
        """
        if not self._expected_gpus:
            return []
        kernel_log = host.KernelLog(Path(self._settings.kernel_log), from_start=True)

        def read() -> Iterable[HealthFinding]:
            while lines := kernel_log.new_lines():
                yield from self._judge_lines(lines)
            kernel_log.close()

        found = [
            replace(finding, severity="warning", message=f"earlier, {finding.message}")
            for finding in self._guarded("kernel_log", read)
            if finding.severity == "exclude"
        ]
        return self._report(found, repeat_standing=False)

    def _sample_hardware(self) -> list[HealthFinding]:
        found = self._guarded("nvml", self._sample_gpus)
        if any(finding.check == "nvml" for finding in found):
            self.reading = None
        events = self._guarded(
            "kernel_log", lambda: self._judge_lines(self._kernel_log.new_lines())
        )
        with self._lock:
            while self._sampler.xids:
                gpu, code = self._sampler.xids.popleft()
                events.append(host.judge_xid(Xid(code), gpu))
            # An event is read once, but a fatal one leaves the node unfit for later launches too.
            for event in events:
                if event.severity == "exclude":
                    self._fatal_events[_key(event)] = event
            found += [*events, *self._fatal_events.values()]
        return found + self._guarded("infiniband", self._sample_ports)

    def _sample_gpus(self) -> Iterable[HealthFinding]:
        samples = self._sampler.sample()
        now = self._clock()
        self._gpus = {
            gpu.index: extended(self._gpus.get(gpu.index, []), now, gpu) for gpu in samples
        }
        self.reading = gpu_rules.summarise(samples) if samples else None
        yield from gpu_rules.judge_count(len(samples), self._expected_gpus)
        yield from gpu_rules.judge_gpus(list(self._gpus.values()), self._settings.max_temperature)

    def _sample_ports(self) -> Iterable[HealthFinding]:
        now = self._clock()
        for port in infiniband.sample_ports(self._infiniband_root, known=list(self._ports)):
            self._ports[port.name] = extended(self._ports.get(port.name, []), now, port)
            fastest = self._fastest_ports.get(port.name, port)
            if port.state == "ACTIVE" and (port.gigabits or 0) >= (fastest.gigabits or 0):
                self._fastest_ports[port.name] = port
        names = infiniband.compute_ports(
            self._fastest_ports.values(), os.environ.get("NCCL_IB_HCA", "")
        )
        latest = [self._ports[name][-1][1] for name in names]
        rates = [port.gigabits or 0 for port in latest if port.state == "ACTIVE"]
        expected = self._settings.infiniband_ports
        found = list(infiniband.judge_port_count(len(rates), expected, has_ports=bool(self._ports)))
        for name in names:
            found += infiniband.judge_port(self._ports[name], self._fastest_ports[name])
        found += infiniband.judge_ceilings(latest)
        if self._whole_machine():
            self.port_rates = rates
            return found
        # With only some of the GPUs, there is no telling which ports are this job's.
        self.port_rates = None
        return [replace(each, severity="warning") if each.subject else each for each in found]

    def _sample_disks(self) -> list[HealthFinding]:
        def sample(check: str, path: Path, own: bool) -> Iterable[HealthFinding]:
            return host.judge_disk(check, host.sample_disk(path, may_be_nodes_own=own))

        disks = [("disk", folder, False) for folder in self._folders]
        if self._expected_gpus:
            # Kernels are compiled in scratch space, and NCCL talks through shared memory.
            own = self._whole_machine()
            scratch = Path(os.environ.get("TMPDIR") or "/tmp")
            disks += [("disk", scratch, own), ("shared_memory", SHARED_MEMORY, own)]
        return [
            finding
            for check, path, own in disks
            for finding in self._guarded(check, partial(sample, check, path, own), str(path))
        ]

    def _judge_lines(self, lines: list[str]) -> Iterable[HealthFinding]:
        return host.judge_kernel_lines(
            lines, self._sampler.addresses, whole_machine=self._whole_machine()
        )

    def _whole_machine(self) -> bool:
        """Whether the job has all the machine's GPUs, and so its ports and disks too."""
        return self._sampler.sees_whole_machine or "CUDA_VISIBLE_DEVICES" not in os.environ

    def _guarded(
        self, check: str, look: Callable[[], Iterable[HealthFinding]], subject: str = ""
    ) -> list[HealthFinding]:
        """Calls `look` within the time limit, and turns its failure into a warning.

        Each source has its own limit, so one that is stuck does not hold up the others.
        """
        name = subject or check
        time_limit = self._time_limits.setdefault(name, TimeLimit("it", self._call_seconds))
        try:
            return time_limit(lambda: list(look()))
        except Exception as error:  # Whatever goes wrong with watching, training goes on.
            return [replace(unchecked(check, f"{name} cannot be read: {error}"), subject=subject)]

    def _report(self, found: list[HealthFinding], *, repeat_standing: bool) -> list[HealthFinding]:
        """Picks the findings that are new, and with `repeat_standing` all but old warnings."""
        now = self._clock()
        reported: dict[object, HealthFinding] = {}
        with self._lock:
            for finding in found:
                if finding.check in self._settings.ignore:
                    finding = replace(finding, severity="warning")
                key = _key(finding)
                last = self._last_seen.get(key)
                self._last_seen[key] = now
                # Trouble that returns after a quiet hour is news. A missing tool never is again.
                new = last is None or (finding.cause != "none" and now - last > WINDOW_SECONDS)
                if new or (repeat_standing and finding.severity != "warning"):
                    reported.setdefault(key, finding)
        return list(reported.values())

    def _cleared(
        self, found: list[HealthFinding], unpolled: Collection[str]
    ) -> list[HealthFinding]:
        """Says which reasons to swap, and which faults that may pass, no longer show."""
        showing = {
            finding.topic: finding
            for finding in found
            if finding.severity == "swap" or (finding.severity == "exclude" and finding.may_pass)
            if finding.check not in ("dcgm", *self._settings.ignore)
        }
        worse = {finding.topic for finding in found if finding.severity == "exclude"}
        unread = {finding.check for finding in found if finding.cause == "none"}
        with self._lock:
            gone = [
                finding
                for topic, finding in self._clearable.items()
                if topic not in showing and topic not in worse
                if finding.check not in unpolled and _source(finding) not in unread
            ]
            for finding in gone:
                del self._clearable[finding.topic]
                self._last_seen.pop(_key(finding), None)
            self._clearable.update(showing.items())
        return [replace(finding, severity="cleared") for finding in gone]


def _source(finding: HealthFinding) -> str:
    """Gives the check under which it is reported that the finding's source cannot be read."""
    if finding.check.startswith("infiniband"):
        return "infiniband"
    return finding.check if finding.check in ("disk", "shared_memory", "script") else "nvml"


def _key(finding: HealthFinding) -> object:
    """Gives what two findings share if one merely repeats the other."""
    return finding.check, finding.severity, finding.cause, finding.gpu, finding.subject
