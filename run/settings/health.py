"""The `health` section."""

from typing import Annotated

from pydantic import Field

from .fields import AbsolutePath, Count, PositiveAmount, Section


class Health(Section):
    """How nodes are checked before a launch, and watched while they train."""

    poll_seconds: PositiveAmount = 10.0
    """How often each node's GPUs, InfiniBand ports and kernel log are read."""
    max_temperature: PositiveAmount = 88.0
    """In °C. A GPU above it gets a warning, and a planned swap if it stays there."""
    infiniband_ports: Count = 0
    """How many compute ports, InfiniBand or RoCE, a node must have active."""
    kernel_log: AbsolutePath = "/dev/kmsg"
    """Where Xid and SXid lines are read: this or a syslog file. `/dev/null` for nowhere."""
    dcgm_level: Annotated[Count, Field(le=4)] = 0
    """Runs `dcgmi diag -r LEVEL` before a launch; 0 does not. Level 1 takes about a minute."""
    script: AbsolutePath | None = None
    """The site's own check, run before a launch. A node that fails it does not train."""
    script_seconds: PositiveAmount = 60.0
    """How long the site's check may take."""
    ignore: tuple[str, ...] = ()
    """Names of checks whose findings are only ever warnings, such as `pcie_width`."""
