import asyncio
import os
import subprocess
from types import SimpleNamespace

from outlast.launch.agent.crews import Crews
from outlast.launch.topology import numa
from outlast.launch.waiting import Condition
from outlast.run.settings import load_settings


def test_ranks_on_gpus_are_bound_to_the_cores_chosen_for_them(monkeypatch):
    core, warnings = frozenset([max(os.sched_getaffinity(0))]), []
    monkeypatch.setattr(numa, "cores_near_gpus", lambda sysfs: [core])
    crews = Crews(load_settings("toy"), [], "cuda", "127.0.0.1", Condition(), warnings.append)
    asyncio.run(crews.survey_gpus())
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as rank:
        crews.bind(SimpleNamespace(members={0: SimpleNamespace(process=rank)}))
        assert (os.sched_getaffinity(rank.pid), warnings) == (core, [])
