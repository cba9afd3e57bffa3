"""Who said a line and when, from what launchers, containers and loggers put before it."""

import json
import re
from dataclasses import dataclass, field
from datetime import date

YEAR = 366 * 86400
_MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
_STAMP = re.compile(
    r"(?:\d{4}[-/](\d\d)[-/](\d\d)[ T_]"  # ISO
    r"|\b[IWEF](\d\d?)(\d\d) "  # glog, and c10 with no leading zero
    rf"|\b({'|'.join(_MONTHS)}) +(\d\d?) )"  # syslog, dmesg -T
    r"(\d\d):(\d\d):(\d\d)(?:[.,]\d+)?(?P<zone>Z\b|[+-][01]\d:?[0-5]\d\b)?"
)
_UPTIME = re.compile(r"(?:<\d>)?\[ *(\d{1,10})\.\d{6}\]")
# Docker, containerd and kubectl add theirs before the launcher's.
_CONTAINER = r"(?:\[pod/\S+\] |[\w.-]+ +\| )?(?:[\d-]{10}T\S+ (?:std(?:out|err) [FP] )?)?"
_SRUN_LABEL = re.compile(_CONTAINER + r" *(\d{1,6}): ")
_HYDRA_LABEL = re.compile(_CONTAINER + r"\[(\d{1,6})\] (?! *\d+ )")
_OPEN_MPI_LABEL = re.compile(r"[\[@]\d+,(\d{1,6})\](?:\[[\w.:-]+\])?<std")
_PDSH_LABEL = re.compile(_CONTAINER + r"([A-Za-z][\w.-]*): ")
# With `torchrun --role rank --tee`, the local rank comes first and looks like the global one.
_RANK = re.compile(
    r"(?:\[rank\d+\]:)?\[rank(\d{1,7})\]:( ?)|\[Rank (\d{1,7})\]|\[PG [^\]]{0,200} Rank (\d{1,7})\]"
)
_LOCAL_RANK = re.compile(r"\[default(\d{1,3})\]:")
_HOST = re.compile(
    r"(?<![\w.-])([A-Za-z][\w.-]*):(\d{1,8}):\d+(?: \[\d+\] |: *\d+\])"  # NCCL, UCX
    r"|:\d\d\S{0,40} ([A-Za-z][\w.-]*) kernel: "  # syslog
    r"|slurmstepd-([\w.-]+): "
)
_SYSTEM_LOG = re.compile(
    r"(?:<\d>)?\[ *\d+\.\d{6}\] (?!\[)|\[\w{3} \w{3} +\d+ [\d:]{8} \d{4}\] |kern +:"  # dmesg
    r"|(?:\w{3} +\d+ [\d:]{8}|[\d-]{10}T\S+) \S+ (?!slurm|python|torchrun)"  # syslog
    r"(?:kernel|[\w.-]+\[\d+\]): "
)


@dataclass(slots=True, eq=False, kw_only=True)
class Prefixes:
    """What a log line's prefixes say about who printed it, and when."""

    time: float | None = None
    """Seconds into the year, which most log lines omit."""
    zone: int | None = None
    """Seconds east of UTC, where the line says."""
    rank: int | None = None
    task: int | None = None
    """The label that srun or mpirun gave the line."""
    host: str | None = None
    uncaught: bool = False
    """It was printed by PyTorch's exception hook, so the process died of it."""
    facts: dict[str, str] = field(default_factory=dict)
    """Any of `uptime`, `pid`, `local` (the local rank), `mpi`, and `label`, which may be a host."""

    def read_prefixes(self, text: str) -> None:
        """Fills in the fields from a log line."""
        if stamp := _STAMP.search(text):
            self.time, self.zone = _seconds_into_year(stamp), _zone(stamp["zone"])
        if uptime := _UPTIME.match(text):
            self.facts["uptime"] = uptime[1]
        if label := _SRUN_LABEL.match(text):
            self.task = int(label[1])
        elif label := _HYDRA_LABEL.match(text) or _OPEN_MPI_LABEL.search(text):
            self.task = int(label[1])
            self.facts["mpi"] = "label"
        elif label := _PDSH_LABEL.match(text):
            self.facts["label"] = short_name(label[1])
        if rank := _RANK.search(text):
            self.rank = int(rank[1] or rank[3] or rank[4])
            self.uncaught = bool(rank[2]) and not _STAMP.search(text, rank.end())
        if local := _LOCAL_RANK.search(text):
            self.facts["local"] = local[1]
        if host := _HOST.search(text):
            self.host = short_name(host[1] or host[3] or host[4])
            if host[2]:
                self.facts["pid"] = host[2]


def unwrap_docker_json(line: bytes) -> bytes:
    """A line of Docker's own log file as `docker logs --timestamps` prints it. Others stay."""
    try:
        record = json.loads(line)
        text = f"{record['time']} {record['log']}"
    except (ValueError, KeyError, TypeError, RecursionError):
        return line
    return text.rstrip("\r\n").encode(errors="replace")


def is_system_log(text: str) -> bool:
    """Whether the kernel or one of the host's daemons wrote this line."""
    return bool(_SYSTEM_LOG.match(text))


def short_name(host: str) -> str:
    """The name as Slurm knows it, without the domain. An address stays whole."""
    return host if is_address(host) else host.partition(".")[0]


def is_address(host: str) -> bool:
    return ":" in host or host.replace(".", "").isdigit()


def _seconds_into_year(stamp: re.Match[str]) -> float | None:
    month = int(stamp[1] or stamp[3] or _MONTHS.index(stamp[5]) + 1)
    try:
        day = date(2000, month, int(stamp[2] or stamp[4] or stamp[6])) - date(2000, 1, 1)
    except ValueError:
        return None
    return day.total_seconds() + int(stamp[7]) * 3600 + int(stamp[8]) * 60 + int(stamp[9])


def _zone(text: str | None) -> int | None:
    if text is None:
        return None
    if text == "Z":
        return 0
    seconds = int(text[1:3]) * 3600 + int(text[-2:]) * 60
    return -seconds if text[0] == "-" else seconds
