import pytest

from outlast.launch.policy.hangs import judge_hang, waits_for_network, waits_for_storage
from outlast.launch.protocol import SilentRank
from outlast.run.link.messages import CollectiveCounts, Heartbeat, ProbeReply
from outlast.run.settings.schema import Watchdog


def at(channel, enqueued, started, completed, operation="allreduce"):
    return CollectiveCounts(channel, enqueued, started, completed, enqueued > completed, operation)


def judge(*ranks, silent=(), phase="training", per_node=2):
    answers = {
        rank: ProbeReply(Heartbeat(5, phase, 9), list(each)) for rank, each in enumerate(ranks)
    }
    answers = {rank: answer for rank, answer in answers.items() if rank not in dict(silent)}
    return judge_hang(answers, dict(silent), lambda rank: f"node{rank // per_node}", 9)


def test_all_have_enqueued_the_same_and_one_has_not_completed():
    done, stuck = [at("dp", 8, 8, 8)], [at("dp", 8, 8, 7)]
    verdict = judge(done, done, stuck, done)
    assert (verdict.rank, verdict.nodes, verdict.blame) == (2, ("node1",), "strike")


def test_hosts_run_ahead_of_their_gpus_and_the_laggard_still_shows():
    next_one, stuck = [at("dp", 11, 9, 8)], [at("dp", 11, 8, 7)]
    assert judge(next_one, stuck, next_one, next_one).rank == 1


def test_a_stuck_kernel_is_found_through_tensor_and_data_groups():
    verdict = judge(
        [at("tp0", 9, 9, 9), at("dp0", 4, 4, 3)],
        [at("tp0", 9, 9, 9), at("dp1", 4, 4, 3)],
        [at("tp1", 9, 6, 5), at("dp0", 4, 3, 3)],
        [at("tp1", 9, 5, 5), at("dp1", 4, 3, 3)],  # its GPU never reached the sixth
    )
    assert (verdict.rank, verdict.collateral) == (3, (0, 1, 2))


def test_a_different_collective_is_blamed_on_the_minority():
    usual, odd = [at("dp", 8, 8, 7)], [at("dp", 8, 8, 7, "broadcast")]
    assert judge(usual, usual, usual, odd).rank == 3
    assert judge(usual, odd).rank is None


def test_when_all_are_in_the_same_collective_the_fabric_is_suspected_and_no_node():
    verdict = judge(*[[at("dp", 8, 8, 7)]] * 4)
    assert (verdict.rank, verdict.nodes, verdict.blame, verdict.test_fabric) == (
        None,
        (),
        "none",
        True,
    )


def lost_transfer():
    """Stage 0 has sent its fourth activation, and waits for a gradient. It never arrived."""
    sender = [at("0 to 1", 4, 4, 4, "send"), at("1 to 0", 3, 3, 2, "recv")]
    receiver = [at("0 to 1", 4, 4, 3, "recv"), at("1 to 0", 2, 2, 2, "send")]
    return sender, receiver


def test_a_transfer_that_is_lost_between_nodes_strikes_neither_end_and_tests_the_fabric():
    verdict = judge(*lost_transfer(), per_node=1)
    assert (verdict.rank, verdict.nodes, verdict.blame) == (None, (), "none")
    assert verdict.test_fabric and "between node1 and node0" in verdict.evidence[1]


def test_the_fabric_is_tested_though_the_receiver_also_waits_for_its_next_stage():
    first, second = lost_transfer()
    second += [at("1 to 2", 3, 3, 3, "send"), at("2 to 1", 3, 3, 2, "recv")]
    third = [at("1 to 2", 4, 4, 3, "recv"), at("2 to 1", 2, 2, 2, "send")]
    assert judge(first, second, third, per_node=1).test_fabric


def test_a_transfer_that_is_lost_within_a_node_strikes_it():
    verdict = judge(*lost_transfer(), per_node=2)
    assert (verdict.nodes, verdict.blame, verdict.test_fabric) == (("node0",), "strike", False)


def test_a_stage_that_never_sent_is_still_the_culprit():
    verdict = judge([at("0 to 1", 3, 3, 3, "send")], [at("0 to 1", 4, 4, 3, "recv")], per_node=1)
    assert (verdict.rank, verdict.blame, verdict.test_fabric) == (0, "strike", False)


def test_a_tie_between_nodes_strikes_nobody():
    waiting, behind = [at("dp", 8, 8, 7)], [at("dp", 7, 7, 7)]
    assert judge(waiting, behind, behind, waiting).blame == "none"
    assert judge(waiting, waiting, behind, behind).nodes == ("node1",)


def test_silence_outweighs_the_counts():
    waiting, behind = [at("dp", 8, 8, 7)], [at("dp", 7, 7, 7)]
    assert judge(waiting, behind, [], silent={2: SilentRank(9, "stopped", "training")}).rank == 2


def test_a_script_in_which_nobody_waits_may_just_be_computing():
    assert judge([], [], phase="script") is None
    assert judge([]).rank == 0


def test_a_rank_that_reads_is_waited_for_unless_another_is_frozen():
    answers = {
        0: ProbeReply(Heartbeat(5, "training", 9), []),
        1: ProbeReply(Heartbeat(5, "data", 9), []),
    }
    assert waits_for_storage(answers, {}) == [1]
    assert waits_for_storage({0: answers[0]}, {1: SilentRank(9, "disk-sleep", "data")}) == [1]
    assert waits_for_storage(answers, {2: SilentRank(9, "stopped", "data")}) == []


def test_a_restore_that_is_stuck_in_a_collective_is_no_wait_for_storage():
    answers = {
        rank: ProbeReply(Heartbeat(0, "restoring", 9), [at("dp", 1, 1, 0)]) for rank in range(2)
    }
    assert waits_for_storage(answers, {}) == []


def test_building_indexes_may_hold_the_gil():
    assert waits_for_storage({}, {0: SilentRank(9, "running", "indexing")}) == [0]


@pytest.mark.parametrize("state", ["running", "sleeping"])
def test_the_chain_of_waits_outweighs_the_silence_of_a_live_rank(state):
    """Behind a stuck peer the launch queue fills, and a launch may then block with the GIL held."""
    waiting, behind = [at("dp", 8, 8, 7)], [at("dp", 7, 7, 7)]
    silent = {2: SilentRank(9, state, "training")}
    assert judge(waiting, behind, [], silent=silent).rank == 1
    assert judge(waiting, waiting, [], silent=silent).rank == 2


def judge_with_user_buffers(*ranks, silent=()):
    """Each node is a tensor-parallel group of two."""
    answers = {
        rank: ProbeReply(Heartbeat(5, "training", 9), each, user_buffer_group=(rank & ~1, rank | 1))
        for rank, each in enumerate(ranks)
        if rank not in dict(silent)
    }
    return judge_hang(answers, dict(silent), lambda rank: f"node{rank // 2}", 9, "cuda")


def test_ranks_that_wait_in_user_buffers_for_a_stalled_transfer_are_not_its_culprits():
    verdict = judge_with_user_buffers(
        [at("dp0", 5, 5, 4, "allgather")],
        [at("dp1", 5, 5, 5)],  # its gather has ended, and it waits unseen for rank 0
        [at("dp0", 5, 5, 4, "allgather")],
        [at("dp1", 6, 6, 5)],
    )
    assert (verdict.nodes, verdict.blame, verdict.test_fabric) == ((), "none", True)


def test_within_a_user_buffer_group_only_a_rank_that_is_behind_is_named():
    waiting = [[at(f"dp{index}", 6, 6, 5)] for index in (0, 1)]
    behind = judge_with_user_buffers([at("dp0", 5, 5, 5)], [at("dp1", 4, 4, 4)], *waiting)
    assert (behind.rank, behind.nodes) == (1, ("node0",))
    level = judge_with_user_buffers([at("dp0", 5, 5, 5)], [at("dp1", 5, 5, 5)], *waiting)
    assert (level.rank, level.nodes, level.blame) == (None, ("node0",), "strike")


def test_a_silent_rank_is_named_beside_those_that_may_wait_for_it_in_user_buffers():
    waiting = [[at(f"dp{index}", 6, 6, 5)] for index in (0, 1)]
    silent = {1: SilentRank(9, "running", "training")}
    verdict = judge_with_user_buffers([at("dp0", 5, 5, 5)], [], *waiting, silent=silent)
    assert (verdict.rank, verdict.nodes) == (None, ("node0",))
    assert "rank 1 has been silent" in verdict.evidence[1]


def test_a_collective_that_is_unfinished_on_several_nodes_tests_the_fabric():
    done, stuck = [at("dp", 8, 8, 8)], [at("dp", 8, 8, 7)]
    verdict = judge(done, stuck, stuck, stuck)
    assert (verdict.blame, verdict.test_fabric) == ("none", True)


def test_a_hang_on_the_network_outlasts_infinibands_retries_unless_a_limit_is_set():
    on_network, retries = judge(*[[at("dp", 8, 8, 7)]] * 4), 4.096e-6 * 2**20 * 8
    assert waits_for_network(Watchdog(), on_network, retries)
    assert not waits_for_network(Watchdog(), on_network, 60)
    assert not waits_for_network(Watchdog(hang_seconds=5), on_network, 6)
    assert not waits_for_network(Watchdog(), judge([]), 20)


def stages_of_three_replicas(stalled_link=False, stuck=None):
    """Six nodes. The first stage's even ranks wait in a gather, and the second stage for them."""
    first = [[at(f"dp{rank % 2}", 5, 5, 5 - (rank % 2 == 0))] for rank in range(6)]
    if not stalled_link:
        first[stuck] = [at("dp0", 4, 4, 4)]
    first = [[*each, at(f"from {rank}", 7, 7, 7, "send")] for rank, each in enumerate(first)]
    return [*first, *([at(f"from {rank}", 8, 8, 7, "recv")] for rank in range(6))]


@pytest.mark.parametrize("sound", range(12))
def test_a_sound_rank_that_falls_silent_does_not_hide_a_stalled_link(sound):
    silent = {sound: SilentRank(9, "running", "training")}
    assert judge_with_user_buffers(*stages_of_three_replicas(True), silent=silent).test_fabric


@pytest.mark.parametrize("sound", [each for each in range(12) if each != 2])
def test_a_sound_rank_that_falls_silent_does_not_hide_a_stuck_gpu(sound):
    silent = {sound: SilentRank(9, "running", "training")}
    verdict = judge_with_user_buffers(*stages_of_three_replicas(stuck=2), silent=silent)
    assert (verdict.nodes, verdict.blame) == (("node1",), "strike")


def test_a_stopped_rank_and_a_silent_one_on_a_cpu_need_no_fabric_test():
    waiting = [at("dp", 8, 8, 7)]
    stopped = judge_with_user_buffers(
        *[waiting] * 4, silent={2: SilentRank(9, "stopped", "training")}
    )
    spinning = judge(*[waiting] * 4, silent={2: SilentRank(9, "running", "training")})
    assert [(each.rank, each.test_fabric) for each in (stopped, spinning)] == [(2, False)] * 2
