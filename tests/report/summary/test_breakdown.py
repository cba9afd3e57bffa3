"""A step's breakdown in the report, the page and W&B, beside the plan, and its advice."""

import re

import pytest

from outlast.report.page import render_page
from outlast.report.publish.history import WandbHistory
from outlast.report.summary.figures import build_report
from outlast.report.summary.text import summary_text
from outlast.run.journal import events as ev
from outlast.run.journal.parts import PARTS
from outlast.run.model.layout import Layout
from outlast.run.plan.cards import CARDS
from outlast.run.plan.speed import step_time
from outlast.run.pretrained.resolving import resolve_settings
from outlast.run.schedule.values import dotted
from support.journals import Story, running

H100 = CARDS["h100"]
LAYOUT = ["parallel.tensor=4", "parallel.pipeline=2", "parallel.virtual_stages=5"]


def as_planned(*overrides, node="node", more=None, **fields):
    """The 30B, whose last stage takes what the plan says, and `more` seconds in some parts."""
    settings = resolve_settings("llama3-30b", [*LAYOUT, *overrides])
    time = step_time(settings, Layout.of(settings, settings.ranks), H100)
    parts = {name: getattr(time, name) for name in ("forward", "backward", "optimizer", "bubble")}
    parts |= {f"{kind}_parallel": seconds for kind, seconds in time.exposed.items()}
    for part, seconds in (more or {}).items():
        parts[part] = parts.get(part, 0) + seconds
    stages = {part: [0.9 * seconds, seconds] for part, seconds in parts.items()}
    pids = {f"{node}{n}": [7] * 8 for n in range(settings.cluster.nodes)}
    story = Story(settings).start().add(ev.Launched(1, settings.ranks, pids, ""))
    story.attempt = 1
    story.add(ev.Restored(1, 0, "start", H100.name, "Transformer Engine", 1e15, "", 1e11, 10))
    event = ev.Breakdown(1, 9, 4, sum(parts.values()), stages, **fields)
    event.tokens = settings.tokens_per_step
    return story.train(9).add(event), time


def breakdown_of(story):
    return build_report(story.ledger())["breakdown"]


def test_a_run_that_goes_as_planned_is_shown_beside_the_plan_and_gets_no_advice():
    story, time = as_planned()
    found = breakdown_of(story)
    assert found["parts"] == pytest.approx(found["predicted"]) and set(found["parts"]) == set(PARTS)
    assert sum(found["predicted"].values()) == pytest.approx(time.total)
    assert (found["slowest_stage"], found["has_user_buffers"], found["advice"]) == (1, True, None)
    text = summary_text(story.ledger())
    assert re.search(rf"^backward +{time.backward:.3f} +[\d.]+% +{time.backward:.3f}$", text, re.M)
    assert "user buffers cannot be seen" in " ".join(text.split())


@pytest.mark.parametrize(
    ("part", "overrides", "setting"),
    [
        ("data", [], "data.paths"),
        ("forward", [], "train.micro_batch"),
        ("backward", ["train.deterministic=true"], "train.deterministic"),
        ("tensor_parallel", ["parallel.overlap_tensor=false"], "parallel.overlap_tensor"),
        ("context_parallel", ["parallel.context=2"], "parallel.context"),
        ("data_parallel", ["parallel.overlap_data=false"], "parallel.overlap_data"),
        ("data_parallel", [], "parallel.bucket_size"),
        ("pipeline_parallel", [], "parallel.virtual_stages"),
        ("bubble", [], "parallel.virtual_stages"),
        ("sync", [], "train.global_batch"),
        ("saving", ["checkpoint.memory_every_steps=1"], "checkpoint.memory_every_steps"),
        ("callbacks", [], "train.gc_every_steps"),
    ],
)
def test_the_advice_names_the_largest_gap_and_a_setting(part, overrides, setting):
    story, _ = as_planned(*overrides, more={"optimizer": 0.3, part: 0.5})
    advice = breakdown_of(story)["advice"]
    assert (advice["part"], advice["seconds"]) == (part, pytest.approx(0.5))
    named = set(re.findall(r"\b[a-z]+\.[a-z_0-9]+", advice["text"]))
    assert setting in named and named <= set(dotted(story.settings))
    assert setting in summary_text(story.ledger())


def test_traffic_that_user_buffers_hide_in_the_passes_is_no_gap():
    hidden = as_planned()[1].exposed["tensor"]
    more = {"tensor_parallel": -hidden, "forward": hidden / 3, "backward": 2 * hidden / 3}
    assert breakdown_of(as_planned(more=more)[0])["advice"] is None


def test_a_slow_rank_is_blamed_and_not_the_traffic_in_which_the_others_wait():
    slowest = {"forward": ev.Slowest(523, 2.0, 1.0), "data_parallel": ev.Slowest(3, 1.1, 1.1)}
    story, _ = as_planned(
        node="<b>", more={"data_parallel": 1}, slowest=slowest, transfer={"data_parallel": 0.1}
    )
    ledger = story.ledger()
    found = (report := build_report(ledger))["breakdown"]
    assert [(each["rank"], each["node"]) for each in found["slowest_ranks"]] == [(523, "<b>65")]
    assert (found["advice"]["part"], found["slowest_groups"]) == ("forward", [])
    page = render_page({"run": ledger}, {"run": report})
    assert "Rank 523 on &lt;b&gt;65" in page and "<b>65" not in page
    assert f"<td>{found['predicted']['backward']:.3f}</td>" in page and "Each stage" in page


def test_a_group_whose_members_all_wait_is_named():
    slowest, transfer = {"data_parallel": ev.Slowest(9, 1.2, 0.1)}, {"data_parallel": 1.1}
    found = breakdown_of(as_planned(more={"sync": 1}, slowest=slowest, transfer=transfer)[0])
    assert [each["ranks"] for each in found["slowest_groups"]] == [list(range(1, 512, 4))]
    assert "ranks 1, 5, …, 509" in found["advice"]["text"]
    assert found["slowest_groups"][0]["rank"] is None
    fields = {"slowest": slowest, "transfer": transfer, "slow_links": {"data_parallel": 17}}
    found = breakdown_of(as_planned(more={"sync": 1}, **fields)[0])
    assert "rank 17 on node2 alone is slow" in found["advice"]["text"]


def test_only_the_last_attempt_that_was_measured_counts_and_its_steps_weigh_alike():
    def measured(attempt, steps, forward, rank):
        slowest = {"forward": ev.Slowest(rank, 2 * forward, forward)}
        return ev.Breakdown(attempt, 9, steps, forward + 1, {"forward": [forward]}, slowest)

    story = running().train(9)
    assert breakdown_of(story) is None
    story.add(measured(1, 50, 9.0, 0)).fail().launch().restore(9)
    story.add(measured(2, 3, 1.0, 1)).add(measured(2, 1, 2.0, 0)).fail().launch(nodes=["node2"])
    found = breakdown_of(story)
    assert (found["attempt"], found["steps"], found["parts"]["forward"]) == (2, 4, 1.25)
    assert (found["unaccounted_seconds"], found["predicted"]) == (1, None)
    assert [(each["rank"], each["node"]) for each in found["slowest_ranks"]] == [(1, "node1")]


def test_wandb_gets_the_reports_figures():
    story, _ = as_planned(more={"bubble": 1}, slowest={"forward": ev.Slowest(523, 2.5, 1.0)})
    history, found = WandbHistory(), breakdown_of(story)
    *_, row = (row.values for event in story.events for row in history.rows(event))
    assert row["breakdown/bubble"] == found["parts"]["bubble"]
    assert row["breakdown/plan_bubble"] == found["predicted"]["bubble"]
    assert (row["slowest/forward_rank"], row["slowest/forward_excess"]) == (523, 1.5)
    assert row["slowest/stage_0_compute"] < row["slowest/stage_1_compute"]
