import time
from types import SimpleNamespace

import torch.distributed as dist

from outlast.run.link.messages import Heartbeat, Probe
from outlast.run.settings import load_settings
from outlast.train.watch import probe, recorder


def test_a_collective_that_began_since_the_last_heartbeat_is_progress(monkeypatch):
    store, sent = dist.TCPStore("127.0.0.1", 0, is_master=True), []
    config = SimpleNamespace(store=("127.0.0.1", store.port))
    link = SimpleNamespace(assignment=SimpleNamespace(config=config, rank=0), send=sent.append)
    link.beat = lambda: Heartbeat(0, "script", time.monotonic() - link.moved_at)
    monkeypatch.setattr(probe.TrafficLog, "install", lambda self: None)
    probe.watch_script(link, load_settings("toy"))
    link.on_beat()
    link.moved_at = time.monotonic() - 1000
    link.on_question(Probe())
    enqueued = recorder.total_enqueued()
    monkeypatch.setattr(recorder, "total_enqueued", lambda: enqueued + 1)
    link.on_question(Probe())
    assert [answer.beat.still_seconds >= 1000 for answer in sent] == [True, False]
