"""Has the soak's agents watch the ports in $SOAK_PORTS/NODE, although their nodes have no GPU."""

import os
import sys
from pathlib import Path

if "outlast.launch.agent" in sys.orig_argv:
    from outlast.launch.health.monitor import HealthMonitor

    class _WithPorts(HealthMonitor):
        def __init__(self, *arguments):
            node = os.environ.get("SLURMD_NODENAME") or sys.orig_argv[-3]
            super().__init__(*arguments, infiniband_root=Path(os.environ["SOAK_PORTS"], node))

        def _sample_disks(self):  # which every check and poll does
            return super()._sample_disks() + self._guarded("infiniband", self._sample_ports)

        def _whole_machine(self):
            return True

    sys.modules[HealthMonitor.__module__].HealthMonitor = _WithPorts
