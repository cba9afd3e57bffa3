"""Which agents a sentinel must still wait for, while they write out their snapshots."""

import asyncio
from collections.abc import Mapping
from typing import Literal

from ..channel import HANDSHAKE_SECONDS, Address, allow_many_connections

Answer = Literal["accepts", "refuses", "silent"]


class Flushes:
    def __init__(self, agents: Mapping[str, Address], here: str, patience: float) -> None:
        """An agent counts as dead once its node has been silent for `patience` seconds."""
        self._agents, self._here, self._patience = agents, here, patience
        self._silent_since: dict[str, float] = {}

    def knock(self) -> dict[str, Answer]:
        async def on_all() -> list[Answer]:
            return await asyncio.gather(*map(knock_at, self._agents.values()))

        allow_many_connections()
        return dict(zip(self._agents, asyncio.run(on_all()), strict=True))

    def living(self, answers: Mapping[str, Answer], now: float) -> set[str]:
        silent = {node for node, answer in answers.items() if answer == "silent"}
        # If no other node answers, the fault may be this node's own network.
        trusted = silent if answers.keys() - silent - {self._here} else set()
        self._silent_since = {node: self._silent_since.get(node, now) for node in trusted}
        dead = {node for node, since in self._silent_since.items() if now - since > self._patience}
        return {node for node, answer in answers.items() if answer != "refuses"} - dead


async def knock_at(address: Address) -> Answer:
    """A host that is alive accepts or refuses, even if the listener is busy, frozen or dead."""
    try:
        _, writer = await asyncio.wait_for(asyncio.open_connection(*address), HANDSHAKE_SECONDS)
    except OSError as error:
        return "refuses" if isinstance(error, ConnectionRefusedError) else "silent"
    writer.close()
    return "accepts"
