"""`python -m outlast.launch.agent NODE HOST PORT`, with the run's secret in the environment."""

import asyncio
import os
import sys

from ...run.system.logs import configure_logging
from ...run.system.processes import adopt_orphans, wake_when_orphaned
from ..channel import allow_many_connections
from ..protocol import OWN_NAME, SECRET
from .agent import serve_node
from .background_log import flush_log_and_exit, log_in_background

configure_logging(times=True)
log_in_background()
node, host, port = sys.argv[1:]
if node == OWN_NAME:
    node = os.environ["SLURMD_NODENAME"]
adopt_orphans()
wake_when_orphaned()
allow_many_connections()
asyncio.run(serve_node(node, (host, int(port)), bytes.fromhex(os.environ.pop(SECRET))))
flush_log_and_exit(0)
