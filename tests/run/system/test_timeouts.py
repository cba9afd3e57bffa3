import contextlib
import threading

import pytest

from outlast.run.system.timeouts import TimedOut, TimeLimit, in_background


def test_a_background_call_runs_in_a_daemon_thread():
    thread = in_background(threading.current_thread, "reader").result()
    assert (thread.name, thread.daemon) == ("reader", True)


def test_a_call_in_time_gives_its_result_or_its_own_error():
    limit = TimeLimit("the driver", 600)
    assert limit(lambda: 7) == 7
    with pytest.raises(ZeroDivisionError):
        limit(lambda: 1 / 0)
    assert limit(lambda: 8) == 8


def test_a_stuck_call_blocks_later_ones_until_it_returns():
    release, called = threading.Event(), threading.Event()
    limit = TimeLimit("the stuck driver", 0.01)
    try:
        with pytest.raises(TimedOut, match="the stuck driver did not answer"):
            limit(release.wait)
        with pytest.raises(TimedOut):
            limit(called.set)
        (stuck,) = (each for each in threading.enumerate() if each.name == "the stuck driver")
    finally:
        release.set()
    stuck.join()
    assert not called.is_set()
    with contextlib.suppress(TimedOut):  # a busy machine may take longer than the limit
        limit(called.set)
    assert called.wait(60)
