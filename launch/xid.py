"""Reads NVIDIA's Xid (GPU) and SXid (NVSwitch) errors from kernel logs, and says what they mean.

The meanings follow the immediate actions in NVIDIA's Xid catalog and Fabric Manager guide: a code
that needs a reset or a reboot excludes its node. One that an application can cause never does.
"""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

HardwareCause = Literal["gpu_hardware", "interconnect"]


class XidMeaning(NamedTuple):
    """What a code stands for, and whether it makes its node unfit."""

    text: str
    excludes: bool = False
    cause: HardwareCause = "gpu_hardware"


_NVLINK5 = range(144, 151)
RECOVERY_ACTION = 154
_FELL_OFF_THE_BUS = 79

XIDS: dict[int, XidMeaning] = {
    8: XidMeaning("a channel stopped making progress"),
    11: XidMeaning("invalid push buffer"),
    13: XidMeaning("graphics engine exception, usually an application bug"),
    25: XidMeaning("illegal push buffer"),
    31: XidMeaning("memory page fault, usually an application bug"),
    32: XidMeaning("corrupted push buffer"),
    37: XidMeaning("driver firmware error"),
    38: XidMeaning("driver firmware watchdog timeout"),
    **dict.fromkeys((39, 40, 41), XidMeaning("copy engine exception")),
    43: XidMeaning("a channel was stopped after an application's fault"),
    44: XidMeaning("fault during a context switch"),
    45: XidMeaning("clean-up after another error, or after a kill"),
    46: XidMeaning("the GPU stopped processing", excludes=True),
    48: XidMeaning("double-bit ECC error", excludes=True),
    54: XidMeaning("auxiliary power is missing", excludes=True),
    62: XidMeaning("an internal micro-controller halted", excludes=True),
    63: XidMeaning("a memory row was marked for remapping"),
    64: XidMeaning("row remapping failed", excludes=True),
    **dict.fromkeys((66, 67), XidMeaning("illegal access by the driver")),
    69: XidMeaning("graphics engine class error"),
    74: XidMeaning("NVLink error", excludes=True, cause="interconnect"),
    79: XidMeaning("the GPU fell off the bus", excludes=True),
    80: XidMeaning("corrupted data was sent to the GPU"),
    92: XidMeaning("many single-bit ECC errors"),
    93: XidMeaning("InfoROM wear limit reached"),
    94: XidMeaning("contained memory error"),
    95: XidMeaning("uncontained memory error", excludes=True),
    109: XidMeaning("context switch timeout", excludes=True),
    110: XidMeaning("security fault", excludes=True),
    119: XidMeaning("the GPU's system processor (GSP) timed out", excludes=True),
    120: XidMeaning("error in the GPU's system processor (GSP)", excludes=True),
    121: XidMeaning("corrected chip-to-chip link errors", cause="interconnect"),
    136: XidMeaning("link training failed", excludes=True, cause="interconnect"),
    137: XidMeaning("illegal access to a peer over NVLink, usually an application bug"),
    140: XidMeaning("unrecovered ECC error", excludes=True),
    141: XidMeaning("fast-path error that needs no action"),
    143: XidMeaning("the GPU failed to initialise", excludes=True),
    # These exclude only when the line says "Fatal".
    **dict.fromkeys(_NVLINK5, XidMeaning("NVLink 5 error", cause="interconnect")),
    151: XidMeaning("the GPU could not rotate its encryption keys", excludes=True),
    # This excludes unless the new action is "None".
    RECOVERY_ACTION: XidMeaning("the GPU's recovery action changed"),
    155: XidMeaning("an NVLink went down", excludes=True, cause="interconnect"),
    156: XidMeaning("a GPU resource was retired", excludes=True),
    158: XidMeaning("fatal timeout in the GPU", excludes=True),
    171: XidMeaning("uncorrectable DRAM error", excludes=True),
    172: XidMeaning("uncorrectable SRAM error", excludes=True),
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
    device: str = ""
    """The PCI address."""
    detail: str = ""
    """The rest of the line."""
    switch: bool = False
    """Whether it is an SXid."""

    @property
    def name(self) -> str:
        return f"{'SXid' if self.switch else 'Xid'} {self.code}"

    @property
    def meaning(self) -> XidMeaning:
        fatal = bool(_FATAL.search(self.detail))
        if self.switch:
            fatal = fatal or self.code in _ALWAYS_FATAL_SXIDS
            text = "fatal NVSwitch error" if fatal else "non-fatal NVSwitch error"
            return XidMeaning(text, fatal, "interconnect")
        meaning = XIDS.get(self.code, XidMeaning("a code that Outlast does not know"))
        if self.code in _NVLINK5:
            return meaning._replace(excludes=fatal)
        if self.code == RECOVERY_ACTION:
            return meaning._replace(excludes=bool(_ACTION_NEEDED.search(self.detail)))
        return meaning

    @property
    def previous(self) -> "Xid | None":
        """The error that this line names as the reason why the driver ended a process's work."""
        match = _PREVIOUS.search(self.detail)
        # An NVLink 5 error that ended work was fatal, though only its own line has the word.
        return Xid(int(match[1]), self.device, "Fatal") if match else None

    def __str__(self) -> str:
        where = f" at {self.device}" if self.device else ""
        return f"{self.name}{where}: {self.meaning.text}"


def parse_xid(line: str) -> Xid | None:
    """Gives the error that a line of dmesg, syslog, the journal or /dev/kmsg reports, if any."""
    if match := _NUMBERED.search(line):
        kind, device, code, detail = match.groups()
        return Xid(int(code), device, detail.strip(), switch=kind == "SXid")
    if match := _UNNUMBERED.search(line):
        return Xid(_FELL_OFF_THE_BUS, match[1].rstrip(":."))
    return None
