"""Whatever bytes arrive on a connection, they are a message or the connection's end."""

import asyncio
from typing import get_args
from unittest.mock import Mock

import msgspec
import pytest
from msgspec import inspect

from outlast.launch import protocol
from outlast.launch.channel import Channel, Closed
from outlast.run.link import messages
from outlast.run.link.framing import LENGTH
from support.fuzzing import damage_bytes, damage_json, fuzz

UNIONS = {
    "to an agent": protocol.ToAgent,
    "from an agent": protocol.FromAgent,
    "to a rank": messages.ToRank,
    "from a rank": messages.FromRank,
}


def example(draw, kind):
    """A value of any type that the protocols use, so that new messages are covered too."""
    match kind:
        case inspect.StructType() | inspect.DataclassType():
            return kind.cls(**{field.name: example(draw, field.type) for field in kind.fields})
        case inspect.UnionType():
            return example(draw, draw.choice(kind.types))
        case inspect.LiteralType():
            return draw.choice(kind.values)
        case inspect.TupleType():
            return tuple(example(draw, item) for item in kind.item_types)
        case inspect.CollectionType():
            return [example(draw, kind.item_type)]
        case inspect.DictType():
            return {example(draw, kind.key_type): example(draw, kind.value_type)}
        case inspect.IntType() | inspect.FloatType():
            return 1
        case inspect.BoolType():
            return True
        case inspect.NoneType():
            return None
    return "text"


@pytest.mark.parametrize("direction", UNIONS)
def test_messages(direction):
    union, writer = UNIONS[direction], Mock()
    decoder, kinds = msgspec.json.Decoder(union), inspect.type_info(union)

    async def receive(content):
        reader = asyncio.StreamReader()
        reader.feed_data(content)
        reader.feed_eof()
        return await Channel(reader, writer).receive(decoder)

    def attempt(draw):
        body = msgspec.json.encode(example(draw, kinds))
        decoder.decode(body)
        body = damage_json(draw, body)
        framed = LENGTH.pack(len(body)) + body
        content = damage_bytes(draw, framed) if draw.random() < 0.3 else framed
        assert type(loop.run_until_complete(receive(content))) in get_args(union)

    with asyncio.Runner() as runner:
        loop = runner.get_loop()
        fuzz(200, attempt, Closed)
