import random

import pytest

from outlast.report.summary.figures import build_report
from outlast.report.summary.mttf import estimate_mttf
from outlast.run.model.arithmetic import flops_per_token
from outlast.run.settings import load_settings
from support.journals import Story, running


def test_shares_count_queues_spares_and_shrunken_periods():
    story = running(queued=40, job="1").train(30).fail(0, "node_lost", "shrink", ["node1"])
    found = build_report(
        story.launch(10, ["node0"]).restore(30).train(5, 2).end().ledger(), price=3
    )
    assert (found["ettr"], found["ettr_without_queue"]) == (0.4, pytest.approx(40 / 60))
    assert found["paid_share"] == pytest.approx((30 * 2 + 10 * 1) / (60 * 3))
    assert found["gpu_hours"]["lost"] == pytest.approx(110 / 3600)
    assert found["dollars"]["lost"] == pytest.approx(330 / 3600)
    assert (found["mfu"], found["mfu_end_to_end"]) == (0.5, 35_000 / (100 * 2 * 1000))


def test_failure_rates_are_of_the_time_that_each_node_was_active():
    story = running().train(30).fail(0, "node_lost", "swap", ["node1"])
    story.launch(0, ["node0", "node2"]).restore(30).train(60).end()
    found = build_report(story.ledger())
    rates = found["failure_rates"]
    assert rates["by_cause"]["node_lost"]["per_1000_node_days"] == 86_400_000 / 200
    assert rates["by_node"] == {"node1": {"failures": 1, "per_1000_node_days": 86_400_000 / 40}}
    assert found["mttf_seconds"]["estimate"] == 100
    assert found["projected_mttf_seconds"][0]["estimate"] == 100 * 2 / 1024


@pytest.mark.parametrize(("recompute", "hardware"), [("none", 1), ("full", 1.325)])
def test_the_30b_in_each_convention(recompute, hardware):
    settings = load_settings("llama3-30b", [f"train.recompute={recompute}"])
    flops = flops_per_token(settings.model, settings.train.seq_len)
    found = build_report(
        Story(settings).start().launch().restore(0, 0, "start", flops).train(1).ledger()
    )
    assert found["mfu_full_attention"] / found["mfu"] == pytest.approx(215.4 / 197.2, abs=1e-3)
    assert found["hfu"] / found["mfu"] == pytest.approx(hardware, abs=1e-3)


def test_a_run_with_no_supervisor_counts_the_nodes_that_it_does_not_name():
    story = running().train(90)
    del story.events[1:4], story.events[1].pids["node1"]
    found = build_report(story.ledger())
    assert found["paid_share"] == pytest.approx(0.9)
    assert found["failure_rates"]["node_days"] == 200 / 86_400


def test_steps_with_no_flops_have_an_ettr_and_no_mfu():
    story = Story().start(script=["a.py"]).launch(1).restore(0, 0, "script", 0).train(9)
    found = build_report(story.ledger())
    assert (found["ettr"], found["mfu"], found["flops_per_token"]) == (0.9, None, None)


@pytest.mark.parametrize(
    ("failures", "least", "most"),  # Garwood's limits for a Poisson mean, as tabulated
    [(1, 0.02532, 5.572), (10, 4.795, 18.39), (100, 81.36, 121.63), (1000, 938.97, 1063.95)],
)
def test_the_interval_is_garwoods(failures, least, most):
    mttf = estimate_mttf(failures, 1.0)
    assert (1 / mttf.high, 1 / mttf.low) == pytest.approx((least, most), rel=3e-4)


def test_no_failure_gives_only_a_lower_bound():
    mttf = estimate_mttf(0, 3689)
    assert (mttf.estimate, mttf.low, mttf.high) == (None, pytest.approx(1000, abs=0.1), None)


def test_the_interval_covers_the_truth_in_censored_runs():
    draw, covered = random.Random(0), 0
    intervals = [estimate_mttf(failures, 400) for failures in range(30)]
    for _ in range(2000):
        failures, time = 0, 0
        while (time := time + draw.expovariate(1 / 100)) < 400:
            failures += 1
        covered += intervals[failures].low <= 100 <= (intervals[failures].high or 100)
    assert 0.95 <= covered / 2000 < 0.995


def resumed(story, step):
    return story.launch().restore(step).train(50)


@pytest.mark.parametrize(
    ("story", "loss", "remedy"),
    [
        (resumed(running().train(50).fail(40, "hang"), 50), "undetected", "hang_seconds"),
        (resumed(running().train(50).fail(), 0), "recomputed", "recovery.mttf_hours"),
        (running().train(50, data=1), "data", "faster storage"),
        (running(queued=99).train(50), "queued", "reservation"),
        (
            running().train(9).fail(action="shrink").launch(0, ["node0"]).restore(9).train(30, 2),
            "shrinking",
            "cluster.spares",
        ),
    ],
)
def test_the_advice_is_for_the_largest_loss(story, loss, remedy):
    advice = build_report(story.ledger())["advice"]
    assert advice["loss"] == loss
    assert remedy in advice["text"]


def test_a_run_that_loses_next_to_nothing_gets_no_advice():
    assert build_report(running().train(20, 1000).ledger())["advice"] is None
