from itertools import islice

from outlast.run.system.backoff import Backoff


def test_pauses_double_up_to_the_longest():
    assert list(islice(Backoff(first=0.5, longest=5), 6)) == [0.5, 1, 2, 4, 5, 5]


def test_a_very_long_outage_overflows_nothing():
    assert Backoff(first=1, longest=60).pause(retries=10**6) == 60


def test_each_iteration_begins_again():
    backoff = Backoff(first=1, longest=60)
    assert list(islice(backoff, 3)) == list(islice(backoff, 3)) == [1, 2, 4]
