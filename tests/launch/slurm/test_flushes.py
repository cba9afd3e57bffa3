import socket

import pytest

from outlast.launch.slurm.flushes import Flushes


def test_an_agent_that_listens_is_waited_for_and_one_that_has_exited_is_not():
    with socket.create_server(("127.0.0.1", 0)) as busy, socket.socket() as gone:
        gone.bind(("127.0.0.1", 0))
        flushes = Flushes({"n1": busy.getsockname(), "n2": gone.getsockname()}, "n1", 30)
        assert flushes.living(flushes.knock(), 0) == {"n1"}


@pytest.mark.parametrize(
    ("n2", "n3", "waited_for"),
    [
        (["accepts"] * 3, ["silent"] * 3, False),
        (["refuses"] * 3, ["silent"] * 3, False),
        (["accepts"] * 3, ["silent", "accepts", "silent"], True),
        (["silent"] * 3, ["silent"] * 3, True),
    ],
    ids=["dead", "dead, the others done", "a flap", "this node is cut off"],
)
def test_only_lasting_silence_while_others_answer_is_death(n2, n3, waited_for):
    flushes = Flushes({}, "n1", 30)
    for now, second, third in zip((0, 20, 40), n2, n3, strict=True):
        living = flushes.living({"n1": "accepts", "n2": second, "n3": third}, now)
    assert ("n3" in living) == waited_for
