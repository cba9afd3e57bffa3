"""Looks for the node behind a fault that points to the network, by testing nodes in pairs."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from .. import protocol as wire
from ..health.pair_test import PairResult, PairTrial, both_passed, culprits, next_round
from ..policy.verdict import Verdict
from .context import Context

# With fewer, a failed pair cannot say which of the two is at fault.
_FEWEST_NODES = 3


async def find_bad_link(context: Context, verdict: Verdict, nodes: Sequence[str]) -> Verdict:
    if len(nodes) < _FEWEST_NODES:
        return verdict
    context.inform(f"the network is suspected, so {len(nodes)} nodes are tested in pairs")
    rounds: list[list[PairTrial]] = []
    while context.stop == "no" and (pairs := next_round(nodes, rounds)):
        rounds.append(await asyncio.gather(*(_trial(context, *pair) for pair in pairs)))
    found = culprits(nodes, rounds)
    if not found:
        return replace(verdict, evidence=(*verdict.evidence, "pair tests named no node"))
    evidence = (*verdict.evidence, *(f"{node} {why}" for node, why in found.items()))
    return replace(
        verdict,
        cause="interconnect",
        rank=verdict.rank if verdict.suspect in found else None,
        nodes=tuple(found),
        blame="hardware",
        evidence=evidence,
    )


async def _trial(context: Context, first: str, second: str) -> PairTrial:
    offers = await context.connections.ask(
        {first: wire.ChoosePairTestAddress()}, wire.PairTestAddress
    )
    halves = {
        node: wire.RunPairTest(offer.address, rank)
        for offer in offers.values()
        for rank, node in enumerate((first, second))
    }
    replies = await context.connections.ask(halves, wire.PairTestResult)
    results = [PairResult(reply.passed, reply.detail) for reply in replies.values()]
    return PairTrial(first, second, both_passed(*results) if len(results) == 2 else None)
