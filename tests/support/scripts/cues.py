"""Lets a test stop time in a user's script. Call `cue(step)` just before `tracker.step`."""

import os
import time
from pathlib import Path

from outlast.run.link.client import AgentClient

FOLDER = "OUTLAST_TEST_CUES"


def cue(step):
    """Waits while the file `hold-STEP` exists, or until the run is asked to stop.

    It also waits until the buddy has the last snapshot, as a step of a real model's length would,
    so that every step gets one.
    """
    if (client := AgentClient.current) is None:
        return
    while client.buddy_is_behind:
        time.sleep(0.005)
    hold = Path(os.environ[FOLDER]) / f"hold-{step}"
    if hold.exists():
        hold.with_name(f"held-{step}-{os.environ['RANK']}").touch()
        while hold.exists() and not client.stop_requested:
            time.sleep(0.02)
