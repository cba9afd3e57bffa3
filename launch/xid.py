"""NVIDIA's Xid (GPU) and SXid (NVSwitch) errors: reading a kernel-log line, and what a code means.

The verdicts follow the immediate actions in NVIDIA's Xid catalog and Fabric Manager guide: a code
that needs a reset or a reboot excludes its node. One that an application can cause never does.
"""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

HardwareCause = Literal["gpu_hardware", "interconnect"]


class Verdict(NamedTuple):
    meaning: str
    excludes: bool = False
    cause: HardwareCause = "gpu_hardware"


_NVLINK5 = range(144, 151)
RECOVERY_ACTION = 154
_FELL_OFF_THE_BUS = 79

XIDS: dict[int, Verdict] = {
    8: Verdict("a channel stopped making progress"),
    11: Verdict("invalid push buffer"),
    13: Verdict("graphics engine exception, usually an application bug"),
    25: Verdict("illegal push buffer"),
    31: Verdict("memory page fault, usually an application bug"),
    32: Verdict("corrupted push buffer"),
    37: Verdict("driver firmware error"),
    38: Verdict("driver firmware watchdog timeout"),
    **dict.fromkeys((39, 40, 41), Verdict("copy engine exception")),
    43: Verdict("a channel was stopped after an application's fault"),
    44: Verdict("fault during a context switch"),
    45: Verdict("clean-up after another error, or after a kill"),
    46: Verdict("the GPU stopped processing", True),
    48: Verdict("double-bit ECC error", True),
    54: Verdict("auxiliary power is missing", True),
    62: Verdict("an internal micro-controller halted", True),
    63: Verdict("a memory row was marked for remapping"),
    64: Verdict("row remapping failed", True),
    **dict.fromkeys((66, 67), Verdict("illegal access by the driver")),
    69: Verdict("graphics engine class error"),
    74: Verdict("NVLink error", True, "interconnect"),
    79: Verdict("the GPU fell off the bus", True),
    80: Verdict("corrupted data was sent to the GPU"),
    92: Verdict("many single-bit ECC errors"),
    93: Verdict("InfoROM wear limit reached"),
    94: Verdict("contained memory error"),
    95: Verdict("uncontained memory error", True),
    109: Verdict("context switch timeout", True),
    110: Verdict("security fault", True),
    119: Verdict("the GPU's system processor (GSP) timed out", True),
    120: Verdict("error in the GPU's system processor (GSP)", True),
    121: Verdict("corrected chip-to-chip link errors", False, "interconnect"),
    136: Verdict("link training failed", True, "interconnect"),
    137: Verdict("illegal access to a peer over NVLink, usually an application bug"),
    140: Verdict("unrecovered ECC error", True),
    141: Verdict("fast-path error that needs no action"),
    143: Verdict("the GPU failed to initialise", True),
    # These exclude only when the line says "Fatal".
    **dict.fromkeys(_NVLINK5, Verdict("NVLink 5 error", False, "interconnect")),
    151: Verdict("the GPU could not rotate its encryption keys", True),
    # Excludes unless the new action is "None".
    RECOVERY_ACTION: Verdict("the GPU's recovery action changed"),
    155: Verdict("an NVLink went down", True, "interconnect"),
    156: Verdict("a GPU resource was retired", True),
    158: Verdict("fatal timeout in the GPU", True),
    171: Verdict("uncorrectable DRAM error", True),
    172: Verdict("uncorrectable SRAM error", True),
}

_ALWAYS_FATAL_SXIDS = frozenset({10003, 12020, 22003, 22011, *range(23001, 23018)})

_NUMBERED = re.compile(r"\b(S?Xid) \((?:PCI:)?([0-9a-fA-F:.]+)\): (\d{1,6})\b,? ?(.*)")
_UNNUMBERED = re.compile(r"NVRM:.*?\b([0-9a-fA-F]{4,8}:[0-9a-fA-F:.]{5,7}).*fallen off the bus")
_FATAL = re.compile(r"(?<![Nn]on-)\bFatal\b")
_PREVIOUS = re.compile(r"caused by previous Xid (\d{1,6})\b")
_ACTION_NEEDED = re.compile(r"\bto 0x0*[1-9a-fA-F]")


@dataclass(frozen=True)
class Xid:
    """One error. From an NVML event, which carries only the code, it is just `Xid(code)`."""

    code: int
    device: str = ""  # PCI address
    detail: str = ""  # the rest of the line
    switch: bool = False  # an SXid

    @property
    def name(self) -> str:
        return f"{'SXid' if self.switch else 'Xid'} {self.code}"

    @property
    def verdict(self) -> Verdict:
        fatal = bool(_FATAL.search(self.detail))
        if self.switch:
            fatal = fatal or self.code in _ALWAYS_FATAL_SXIDS
            meaning = "fatal NVSwitch error" if fatal else "non-fatal NVSwitch error"
            return Verdict(meaning, fatal, "interconnect")
        verdict = XIDS.get(self.code, Verdict("a code that Outlast does not know"))
        if self.code in _NVLINK5:
            return verdict._replace(excludes=fatal)
        if self.code == RECOVERY_ACTION:
            return verdict._replace(excludes=bool(_ACTION_NEEDED.search(self.detail)))
        return verdict

    @property
    def previous(self) -> "Xid | None":
        """The error that this line names as the reason why the driver ended a process's work."""
        match = _PREVIOUS.search(self.detail)
        # An NVLink 5 error that ended work was fatal, though only its own line has the word.
        return Xid(int(match[1]), self.device, "Fatal") if match else None

    def __str__(self) -> str:
        where = f" at {self.device}" if self.device else ""
        return f"{self.name}{where}: {self.verdict.meaning}"


def parse_xid(line: str) -> Xid | None:
    """The error that a line of dmesg, syslog, the journal or /dev/kmsg reports, if any."""
    if match := _NUMBERED.search(line):
        kind, device, code, detail = match.groups()
        return Xid(int(code), device, detail.strip(), switch=kind == "SXid")
    if match := _UNNUMBERED.search(line):
        return Xid(_FELL_OFF_THE_BUS, match[1].rstrip(":."))
    return None
