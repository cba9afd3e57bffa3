import random

from outlast.launch.history import NodeRecord, excluded_nodes, standings
from outlast.launch.history.standing import DAY


def on(day, kind, **fields):
    return NodeRecord(kind, "n", day * DAY, **fields)


def state(day, *records):
    return standings(records, day * DAY)["n"].state


def test_a_second_live_strike_makes_a_suspect_and_shows_both():
    first, second = on(0, "strike", evidence=("a",)), on(6, "strike", evidence=("b",))
    assert (state(6, first), state(7, first)) == ("struck", "good")
    assert standings([first, second], 6.5 * DAY)["n"].records == (first, second)
    assert (state(6.5, first, second), state(13, first, second)) == ("suspect", "good")
    assert excluded_nodes([first, second], 6.5 * DAY) == []
    assert state(8, first, on(8, "strike")) == "struck"
    assert state(1, first, first) == "struck"


def test_clearing_undoes_only_that_runs_strikes_and_what_rested_on_them():
    strikes = on(1, "strike", source="a"), on(1.1, "strike", source="b")
    cleared = standings([*strikes, on(1.2, "clear", source="b")], 1.3 * DAY)["n"]
    assert (cleared.state, cleared.records, cleared.offences) == ("struck", strikes[:1], ())
    assert state(1.3, *strikes, on(1.2, "clear", source="a", since=1.05 * DAY)) == "suspect"
    assert (
        state(
            1.3, *strikes, on(1.15, "exclude", source="b", work="w"), on(1.2, "clear", source="b")
        )
        == "struck"
    )
    assert state(1.3, on(1, "exclude"), on(1.2, "clear")) == "excluded"
    assert state(2, on(1, "clear"), on(2, "strike")) == "struck"


def test_an_exclusion_expires_and_a_passed_check_then_starts_probation():
    early = on(0, "exclude"), on(0.5, "pass")
    assert (state(0.9, *early), state(1, *early)) == ("excluded", "expired")
    checked = *early, on(20, "pass")
    assert (state(26, *checked), state(27, *checked)) == ("probation", "good")
    assert state(21, *checked, on(21, "strike")) == "suspect"
    assert state(28, *checked, on(28, "strike")) == "struck"


def test_repeat_offenders_stay_out_longer_until_they_are_forgotten():
    records, day, sentences = [], 0, []
    for _ in range(7):
        # Two runs report each fault.
        records += [on(day, "exclude", source="a"), on(day, "exclude", source="b")]
        sentences.append(standings(records, day * DAY)["n"].until / DAY - day)
        day += sentences[-1]
    assert sentences == [1, 2, 4, 8, 16, 32, 32]
    assert standings([*records, on(400, "exclude")], 400 * DAY)["n"].until == 401 * DAY


def test_a_persons_exclusion_lasts_until_forgiven():
    records = on(0, "exclude", seconds="forever"), on(1, "exclude"), on(5, "pass")
    assert state(9999, *records) == "excluded"
    assert state(7, *records, on(6, "forgive"), on(7, "strike")) == "struck"


def test_the_order_of_reading_does_not_matter():
    chance = random.Random(5)
    kinds = ["strike", "strike", "exclude", "clear", "pass", "forgive"]
    for _ in range(100):
        records = [on(chance.randrange(20), chance.choice(kinds)) for _ in range(10)]
        assert standings(chance.sample(records, 10), 20 * DAY) == standings(records, 20 * DAY)
