import time
from types import SimpleNamespace

import torch.distributed as dist

from outlast.run.link.messages import Heartbeat, Probe
from outlast.run.settings import load_settings
from outlast.train.watch import flight_recorder, probe


def test_a_collective_that_began_since_the_last_heartbeat_is_progress(monkeypatch):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    config = SimpleNamespace(store=("127.0.0.1", store.port))
    client = SimpleNamespace(assignment=SimpleNamespace(config=config, rank=0))
    client.heartbeat = lambda: Heartbeat(0, "script", time.monotonic() - client.progressed_at)
    monkeypatch.setattr(probe.CollectiveTracker, "install", lambda self: None)
    monitor = probe.ScriptMonitor(client, load_settings("toy"))
    monitor.poll()
    client.progressed_at = time.monotonic() - 1000
    sent = [monitor.answer(Probe())]
    enqueued = flight_recorder.total_enqueued()
    monkeypatch.setattr(flight_recorder, "total_enqueued", lambda: enqueued + 1)
    sent.append(monitor.answer(Probe()))
    assert [answer.beat.still_seconds >= 1000 for answer in sent] == [True, False]
