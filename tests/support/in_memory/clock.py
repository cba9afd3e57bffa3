"""Virtual time, for the event loop and for the modules that read a clock of their own."""

import asyncio
import selectors

_UNIX_TIME_AT_START = 2e9


class VirtualClock:
    """Stands in for the `time` module. It moves only while one of its loops has nothing to do."""

    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def time(self):
        return _UNIX_TIME_AT_START + self.now

    def new_loop(self):
        loop = asyncio.SelectorEventLoop(_JumpingSelector(self))
        loop.time = self.monotonic
        return loop


class _JumpingSelector(selectors.SelectSelector):
    """Skips the time that the loop would sleep for. No socket is ever ready."""

    def __init__(self, clock):
        super().__init__()
        self._clock = clock

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is left to wake one"
        self._clock.now += timeout
        return []
