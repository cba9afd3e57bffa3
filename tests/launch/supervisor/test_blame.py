"""Who ends up blamed, by the real supervisor, policy and history on a modelled cluster."""

import asyncio
import functools
import random

import pytest

from outlast.launch.health.findings import PEERS, HealthFinding
from outlast.launch.history import NodeRecord, write_record
from outlast.launch.policy.verdict import PlannedRestart
from outlast.run.link.messages import Failed
from support.cluster_model import FLAPS, NO_DATA, PORT_DOWN, SCRIPT, XID, Cluster

HOUR, DAY = 3600, 86_400
FOUR = "cluster.nodes=4"
NAN = Failed("step 1 has loss nan, which began in this rank's forward pass", "numerics")
PEER_GONE = Failed("Connection closed by peer", "interconnect", collateral=True)
DATA_GONE = Failed("text.bin has gone since the run began with it", "user_error", final=True)


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    return Cluster(tmp_path, monkeypatch)


def in_a_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(test(*arguments, **fixtures))

    return run


def blamed(cluster):
    """The nodes that any later job would do without, and those that the site was told of."""
    return sorted(cluster.exclusions().nodes), cluster.drained


@in_a_loop
@pytest.mark.parametrize("nodes", [slice(1, 2), slice(0, 5)])
async def test_a_port_that_is_down_for_seconds_does_not_even_end_the_attempt(cluster, nodes):
    job = await cluster.start(cluster.nodes[:5], FOUR)
    await job.train(60)
    cluster.show(PORT_DOWN, cluster.nodes[nodes], seconds=15)
    assert await job.train(HOUR) is None
    assert "this has passed: port a is DOWN" in job.notices()
    assert (job.excluded, cluster.records(), cluster.drained) == (set(), [], [])


@in_a_loop
async def test_a_switch_that_reboots_is_waited_for(cluster):
    job = await cluster.start(cluster.nodes[:5], FOUR)
    await job.train(60)
    for node, seconds in (("n1", 500), ("n2", 520), ("n3", 600)):
        cluster.show(PORT_DOWN, [node], seconds)
    decision = await job.fail(0, failed=PEER_GONE)
    assert (decision.action, decision.active) == ("swap", ["n0", "n1", "n2", "n4"])
    await job.train(HOUR)
    assert job.pool.spares == ["n3"]
    assert (job.excluded, cluster.records(), cluster.drained) == (set(), [], [])


@in_a_loop
async def test_the_next_job_avoids_a_switch_that_stays_down_and_nothing_is_recorded(cluster):
    job = await cluster.start(cluster.nodes[:5], FOUR, "recovery.max_exclusions=0")
    await job.train(60)
    cluster.show(PORT_DOWN, ["n1", "n2"])
    assert (await job.fail(0, failed=PEER_GONE)).action == "requeue"
    assert job.pool.exclusions().avoided == {"n1", "n2"}
    job.end()
    cluster.show(PORT_DOWN, ["n7"])  # under the same switch
    await (await cluster.start(["n0", "n3", "n4", "n5", "n7"], FOUR)).train(HOUR)
    assert (cluster.records(), cluster.drained) == ([], [])


@in_a_loop
async def test_a_port_that_stays_down_on_one_node_is_blamed_after_minutes(cluster):
    job = await cluster.start(cluster.nodes[:5], FOUR)
    await job.train(20)
    cluster.show(PORT_DOWN, ["n1"], HOUR)
    assert (await job.fail(0, failed=PEER_GONE)).action == "swap"
    await job.train(100)
    assert blamed(cluster) == ([], [])
    await job.train(300)
    assert blamed(cluster) == (["n1"], ["n1"])
    await job.train(HOUR)
    assert cluster.excluded() == [], "the port has come back"


@in_a_loop
@pytest.mark.parametrize(("nodes", "finding"), [(1, SCRIPT), (3, SCRIPT), (3, XID)])
async def test_a_check_that_fails_everywhere_blames_nobody(cluster, nodes, finding):
    cluster.show(finding, cluster.nodes)
    job = await cluster.start(cluster.nodes[:nodes], f"cluster.nodes={nodes}")
    assert (job.pool.active, cluster.records(), cluster.drained) == ([], [], [])


@in_a_loop
@pytest.mark.parametrize(("nodes", "swapped"), [(["n1"], ["n1"]), (["n1", "n2", "n4"], [])])
async def test_flaps_cost_a_swap_only_where_they_single_a_node_out(cluster, nodes, swapped):
    job = await cluster.start(cluster.nodes[:6], FOUR)
    await job.train(10)
    cluster.show(FLAPS, nodes[:1], HOUR)
    assert await job.train(10) is None, "the others have yet to be polled"
    cluster.show(FLAPS, nodes[1:], HOUR)
    await job.train(2 * HOUR)
    assert blamed(cluster) == (swapped, swapped)


@in_a_loop
@pytest.mark.parametrize("ports", [[400.0] * 7, [400.0] * 7 + [100.0]])
async def test_a_node_that_is_worse_than_its_peers_from_the_start_is_found(cluster, ports):
    cluster.ports["n0"] = ports
    job = await cluster.start(cluster.nodes[:5], FOUR)
    assert job.pool.active == ["n1", "n2", "n3", "n4"]
    assert [finding.check for finding in job.pool.findings.of("n0")] == [PEERS]
    assert "where most nodes have 8 compute ports active, with 3200 Gb/s" in job.notices()
    cluster.ports["n0"] = [400.0] * 8
    await job.train(60)
    assert (job.pool.sound_spares, cluster.records()) == (["n0"], [])
    cluster.ports["n0"] = ports
    await (await cluster.start(cluster.nodes[:5], FOUR)).train(HOUR)
    assert blamed(cluster) == (["n0"], [])


@in_a_loop
async def test_two_strikes_exclude_only_once_the_work_has_run_well_elsewhere(cluster):
    job = await cluster.start(cluster.nodes[:5], FOUR)
    for _ in range(2):
        await job.train(HOUR)
        decision = await job.fail(1)
    assert (decision.action, decision.exclude) == ("swap", ["n1"])
    await job.train(2 * HOUR)
    assert (cluster.excluded(), cluster.drained) == ([], [])
    await job.train(2 * HOUR)
    assert (cluster.excluded(), cluster.drained) == (["n1"], ["n1"])


async def fail_until_the_job_ends(job):
    while (decision := await job.fail(0)).action not in ("requeue", "stop"):
        pass
    return decision.action


@in_a_loop
@pytest.mark.parametrize("runs", ["aaaa", "abcd"])
async def test_a_script_that_always_crashes_leaves_no_node_blamed(cluster, runs):
    endings = []
    for node, run in zip(cluster.nodes, runs, strict=False):
        job = await cluster.start([node], "recovery.max_restarts=1", run=run, script=["segv.py"])
        endings.append(await fail_until_the_job_ends(job))
    assert endings == ["requeue", "stop", "stop", "stop"]
    assert (cluster.excluded(), cluster.drained) == ([], [])
    await (await cluster.start(["n7"], script=["segv.py"])).train(HOUR)
    assert blamed(cluster) == ([], [])


@in_a_loop
@pytest.mark.parametrize(("change", "excluded"), [([], ["n0"]), (["optimizer.lr=0.5"], [])])
async def test_a_node_that_a_job_cannot_spare_is_judged_by_the_next_job(cluster, change, excluded):
    job = await cluster.start(["n0"])
    assert await fail_until_the_job_ends(job) == "requeue"
    assert job.pool.exclusions().avoided == {"n0"}
    await (await cluster.start(["n1"], *change)).train(HOUR)
    assert (cluster.excluded(), cluster.drained) == (excluded, excluded)


@in_a_loop
async def test_a_nan_on_a_lone_node_is_the_models_whichever_rank_reports_it(cluster):
    job = await cluster.start(["n0"], "cluster.ranks_per_node=2")
    assert (await job.fail(0, failed=NAN)).action == "replay"
    decision = await job.fail(1, failed=NAN)
    assert (decision.action, decision.exclude) == ("stop", ())
    assert "not finite in a replay either" in decision.reason
    assert blamed(cluster) == ([], [])


@in_a_loop
@pytest.mark.parametrize("recurs", [True, False])
async def test_a_nan_that_stays_with_a_node_counts_only_if_it_goes_with_it(cluster, recurs):
    job = await cluster.start(cluster.nodes[:5], FOUR)
    for _ in range(2):
        decision = await job.fail(job.pool.active.index("n1"), failed=NAN)
    assert decision.exclude == ("n1",)
    if recurs:
        assert (await job.fail(0, failed=NAN)).action == "stop"
    else:
        await job.train(HOUR)
    assert blamed(cluster) == (([], []) if recurs else (["n1"], ["n1"]))


@in_a_loop
@pytest.mark.parametrize("follows", [True, False])
async def test_slowness_counts_against_a_node_unless_it_follows_the_rank(cluster, follows):
    job = await cluster.start(cluster.nodes[:6], FOUR)
    slow = PlannedRestart("slow", "straggler", "n1", 1)
    assert (await job.judge(slow)).action == "swap"
    await job.train(120)
    for _ in range(2 * follows):
        again = PlannedRestart("slow", "straggler", "n4", 1)
        assert job.supervisor._planner.plan_swap(again) is None
    await job.train(HOUR)
    assert blamed(cluster) == (([], []) if follows else (["n1"], ["n1"]))
    assert job.excluded == (set() if follows else {"n1"})


@in_a_loop
@pytest.mark.parametrize(("blind", "action"), [(["n0"], "swap"), (["n0", "n1"], "stop")])
async def test_data_that_only_one_node_lacks_costs_a_swap(cluster, blind, action):
    job = await cluster.start(["n0", "n1"])
    await job.train(60)
    cluster.show(NO_DATA, blind, seconds=HOUR)
    assert (await job.fail(0, failed=DATA_GONE)).action == action
    if action == "swap":
        await job.train(HOUR / 2)
        assert job.pool.spares == []
        await job.train(HOUR)
        assert job.pool.spares == ["n0"]
    assert (cluster.records(), cluster.drained) == ([], [])


@in_a_loop
@pytest.mark.parametrize(
    ("nodes", "lost", "recorded"), [(2, ["n1"], []), (3, ["n1"], ["n1"]), (8, ["n1", "n2"], [])]
)
async def test_a_loss_is_recorded_only_alone_and_before_a_witness(cluster, nodes, lost, recorded):
    job = await cluster.start(cluster.nodes[:nodes], "cluster.nodes=2", "cluster.min_nodes=1")
    await job.lose(*lost)
    await job.train(HOUR)
    assert blamed(cluster) == (recorded, recorded)
    assert job.pool.exclusions().avoided == set(lost)


@in_a_loop
async def test_a_lost_node_that_comes_back_is_not_blamed(cluster):
    job = await cluster.start(cluster.nodes[:5], FOUR)
    await job.lose("n1")
    await job.train(60)
    await job.revive("n1")
    await job.train(HOUR)
    assert blamed(cluster) == ([], [])


@in_a_loop
@pytest.mark.parametrize(
    ("gpus", "is_new"), [(["GPU-new"], True), (["GPU-n1"], False), (["GPU-n1", "GPU-back"], False)]
)
async def test_history_follows_the_hardware(cluster, gpus, is_new):
    cluster.show(XID, ["n1"], seconds=10)
    await cluster.start(cluster.nodes[:5], FOUR)
    assert cluster.exclusions().without_rebooted({"n1": cluster.now - 1}).nodes == {"n1"}
    cluster.gpus["n1"], booted = gpus, {"n1": cluster.now + 600}
    cluster.now += HOUR
    assert cluster.exclusions().without_rebooted(booted).nodes == set()
    job = await cluster.start(cluster.nodes[:5], FOUR)
    out = set() if is_new else {"n1"}
    assert job.excluded == cluster.exclusions().without_rebooted(booted).nodes == out


@in_a_loop
@pytest.mark.parametrize(("needed", "used"), [(1, []), (2, ["n1"]), (4, ["n1", "n2"])])
async def test_history_yields_the_nodes_that_a_job_needs_if_they_pass(cluster, needed, used):
    for node, cause, check in [
        ("n1", "node_lost", ""),
        ("n2", "gpu_hardware", "xid_79"),
        ("n3", "gpu_hardware", "xid_79"),
        ("n4", "gpu_hardware", ""),  # a wrong answer, which no health check would show
    ]:
        record = NodeRecord("exclude", node, cluster.now, cause, check=check)
        write_record(cluster.folder / "history", record)
    cluster.show(XID, ["n3"])
    job = await cluster.start(cluster.nodes[:5], f"cluster.nodes={needed}", "cluster.min_nodes=1")
    assert job.pool.active == ["n0", *used]


@in_a_loop
async def test_a_port_that_was_down_before_the_next_job_began_is_the_same_outage(cluster):
    job = await cluster.start(cluster.nodes[:5], FOUR)
    await job.train(60)
    cluster.show(PORT_DOWN, ["n1", "n2"])
    assert (await job.fail(0, failed=PEER_GONE)).action == "requeue"
    job.end()
    cluster.ports["n7"] = [400.0] * 7  # its agent never saw the port active
    await (await cluster.start(["n0", "n3", "n4", "n5", "n7"], FOUR)).train(HOUR)
    assert (cluster.records(), cluster.drained) == ([], [])


@in_a_loop
@pytest.mark.parametrize("check", ["throttling", "temperature", "warming", "script"])
async def test_what_a_rack_shares_is_no_chance_fault_even_in_a_large_job(
    tmp_path, monkeypatch, check
):
    cluster = Cluster(tmp_path, monkeypatch, nodes=42)
    heat = HealthFinding(check, "swap", "gpu_hardware", 0, "GPU 0 is hot")
    cluster.show(SCRIPT if check == "script" else heat, ["n4", "n5"], HOUR / 2)
    job = await cluster.start(cluster.nodes, "cluster.nodes=40", "train.global_batch=40")
    await job.train(HOUR)
    assert (cluster.records(), cluster.drained) == ([], [])


@in_a_loop
async def test_a_crash_that_wanders_excludes_no_node_that_it_happens_to_meet_twice(cluster):
    job = await cluster.start(cluster.nodes[:5], FOUR)
    for rank in (0, 2, 1, 1):
        await job.train(HOUR)
        await job.fail(rank)
    await job.train(DAY)
    assert (cluster.excluded(), cluster.drained) == ([], [])


@in_a_loop
async def test_a_script_that_runs_well_in_a_later_job_may_have_been_mended(cluster):
    job = await cluster.start(["n0"], script=["-m", "mine.train"])
    assert await fail_until_the_job_ends(job) == "requeue"
    await (await cluster.start(["n1"], script=["-m", "mine.train"])).train(HOUR)
    assert (cluster.excluded(), cluster.drained) == ([], [])


@in_a_loop
async def test_a_rebooted_node_that_lists_no_gpus_is_not_let_into_job_after_job(cluster):
    record = NodeRecord("exclude", "n1", cluster.now, "gpu_hardware", gpus=("GPU-n1",))
    write_record(cluster.folder / "history", record)
    cluster.gpus["n1"], booted = [], {"n1": cluster.now + 600}
    cluster.now += HOUR
    job = await cluster.start(cluster.nodes[:4], FOUR)
    assert job.pool.active == []
    assert job.pool.exclusions().without_rebooted(booted).nodes == {"n1"}
    assert job.pool.exclusions().without_rebooted({"n1": cluster.now + 1}).nodes == set()


class Campaign:
    """One run on a cluster with one bad node, from job to job, resubmitted whenever it fails."""

    def __init__(self, cluster, dice):
        self.cluster, self.dice, self.job = cluster, dice, None
        self.bad = dice.choice(cluster.nodes)
        self.defect = dice.choice(["crash", "nan", XID, PORT_DOWN, SCRIPT, FLAPS])
        self.size = 4 + dice.randrange(3)
        self.avoid = cluster.exclusions()
        if not isinstance(self.defect, str):
            cluster.show(self.defect, [self.bad])

    async def running(self):
        cluster = self.cluster
        while self.job is None:
            free = [node for node in cluster.nodes if node not in self.avoid.nodes]
            if len(free) < 4:
                free = [node for node in cluster.nodes if node not in self.avoid.unfit]
            assert len(free) >= 4, "history keeps the run from starting"
            self.dice.shuffle(free)
            free.sort(key=lambda node: node != self.bad)  # others' jobs shun it, so it is idle
            nodes = self.dice.sample(free[: self.size], min(self.size, len(free)))
            self.job = await cluster.start(nodes, FOUR, "numerics.on_nan=skip")
            if not self.job.pool.active:
                self.leave()
        return self.job

    def leave(self, resubmitted=False):
        self.avoid = self.cluster.exclusions() if resubmitted else self.job.pool.exclusions()
        self.job.end()
        self.job = None
        self.cluster.now += 120

    def heed(self, decision):
        if decision and decision.action in ("requeue", "stop"):
            self.leave(resubmitted=decision.action == "stop")

    async def train(self, seconds):
        end = self.cluster.now + seconds
        while self.cluster.now < end:
            job = await self.running()
            if self.bad not in job.pool.active or not isinstance(self.defect, str):
                self.heed(await job.train(end - self.cluster.now))
            else:
                failed = NAN if self.defect == "nan" else None
                self.heed(await job.fail(job.pool.active.index(self.bad), failed=failed))

    async def outage(self):
        nodes = self.dice.sample(self.cluster.nodes, self.dice.randint(1, 8))
        job, finding = await self.running(), self.dice.choice([PORT_DOWN, SCRIPT, FLAPS])
        ours = set(nodes).intersection(job.pool.active).difference([self.bad])
        if len(ours) < 2:  # on one node it must be brief, or it would be that node's fault
            self.cluster.show(PORT_DOWN, nodes, self.dice.uniform(5, 200))
        else:
            self.cluster.show(finding, nodes, self.dice.uniform(5, 2000))
        self.heed(await job.fail(0, failed=PEER_GONE))
        await self.train(HOUR)

    async def power_cut(self):
        job = await self.running()
        nodes = self.dice.sample(sorted(job.connections.present), self.dice.randint(2, 3))
        self.heed(await job.lose(*nodes))
        for node in nodes if self.job else ():
            await job.revive(node)

    async def bug(self):
        """It hits one rank, or all, wherever they run, and goes away by itself."""
        ranks = self.dice.choice([[0], [2], [0, 1, 2, 3]])
        failed, homes = self.dice.choice([None, None, NAN]), set()
        # One that went away having met only one node would be that node's, for all anyone can tell.
        while len(homes) < 2 or self.dice.random() < 0.7:
            job = await self.running()
            home, attempt = job.pool.active[ranks[0]], job.state.attempt
            was_training = job.state.state == "training"
            self.heed(await job.fail(*ranks, failed=failed))
            if was_training or job.state.attempt > attempt:
                homes.add(home)
            if self.job and len(ranks) > 1:
                return
            if self.job and self.dice.random() < 0.1:
                self.leave(resubmitted=True)

    async def time_limit(self):
        await self.running()
        self.leave(resubmitted=self.dice.random() < 0.5)


@in_a_loop
@pytest.mark.parametrize("seed", range(40))
async def test_only_the_bad_node_ends_excluded_and_it_does(cluster, seed):
    dice = random.Random(seed)
    campaign = Campaign(cluster, dice)
    troubles = [campaign.outage, campaign.power_cut, campaign.bug, campaign.time_limit]
    for _ in range(8):
        await dice.choice(troubles)()
        await campaign.train(dice.uniform(60, 3 * HOUR))
        assert {*cluster.excluded(), *cluster.drained} <= {campaign.bad}
    # A day without bugs, and then jobs that have no spare and so must use what they are given.
    await campaign.train(DAY)
    campaign.size = 4
    for _ in range(4):
        await campaign.time_limit()
        await campaign.train(2 * HOUR)
    assert cluster.excluded() == [campaign.bad]
    # A node that only ails is not drained while a job still holds it.
    assert set(cluster.drained) == {campaign.bad} or campaign.defect == FLAPS
