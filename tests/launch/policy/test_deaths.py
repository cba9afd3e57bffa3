from outlast.launch.health.findings import HealthFinding
from outlast.launch.policy.deaths import judge_ending, not_from_the_dump, read_rank_exit
from outlast.launch.protocol import RankExit
from outlast.run.link.messages import Failed

TRACEBACK = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\n'
PEER_GONE = Failed(TRACEBACK + "RuntimeError: [gloo/pair.cc:5] Connection closed by peer [::1]:5")
ECC = Failed(TRACEBACK + "RuntimeError: CUDA error: uncorrectable ECC error encountered")


def judge(*rank_exits, lost=(), findings=()):
    deaths = [read_rank_exit(f"node{rank_exit.rank}", rank_exit) for rank_exit in rank_exits]
    return judge_ending(dict(lost), dict(findings), deaths, None)


def test_the_quiet_death_outweighs_its_loud_victims():
    verdict = judge(RankExit(0, PEER_GONE), RankExit(1, exit_code=-11), RankExit(2, PEER_GONE))
    assert (verdict.cause, verdict.rank, verdict.blame) == ("crash", 1, "strike")
    assert verdict.collateral == (0, 2)
    assert "SIGSEGV" in verdict.evidence[0]


def test_a_rank_that_the_dump_of_its_stacks_has_crashed_is_not_blamed():
    log = "Fatal Python error: Segmentation fault\n\n\nExtension modules: torch._C\n"
    rank_exits = RankExit(0, PEER_GONE), RankExit(1, exit_code=-11, log=log), RankExit(2, ECC)
    victim, crashed, faulty = (
        {rank_exit.rank: read_rank_exit("node0", rank_exit)} for rank_exit in rank_exits
    )
    assert not_from_the_dump({}, victim | crashed) == {}
    assert not_from_the_dump(crashed, victim | crashed) == victim | crashed
    assert not_from_the_dump({}, faulty) == faulty


def test_deaths_on_two_nodes_at_once_strike_neither():
    assert judge(RankExit(0, exit_code=-9), RankExit(1, exit_code=-9)).blame == "none"


def test_victims_alone_name_no_node():
    assert judge(RankExit(0, PEER_GONE), RankExit(1, PEER_GONE)).nodes == ()


def test_the_oom_killer_never_strikes():
    verdict = judge(RankExit(0, exit_code=-9, out_of_memory=True))
    assert (verdict.cause, verdict.blame) == ("host_oom", "none")


def test_hardware_evidence_wins():
    verdict = judge(RankExit(0, exit_code=-6), RankExit(1, ECC))
    assert (verdict.cause, verdict.nodes, verdict.blame) == ("gpu_hardware", ("node1",), "hardware")
    xid = HealthFinding("xid", "exclude", "gpu_hardware", 0, "Xid 79")
    verdict = judge(RankExit(0, exit_code=-6), RankExit(2, PEER_GONE), findings={"node0": [xid]})
    assert (verdict.cause, verdict.rank, verdict.nodes) == ("gpu_hardware", 0, ("node0",))
    assert judge(RankExit(0, PEER_GONE), lost={"node3": "silent"}).nodes == ("node3",)


def test_nothing_wrong_is_no_verdict():
    assert judge() is None


def test_a_port_that_is_down_explains_a_failure_but_is_none_by_itself():
    down = {"node1": [HealthFinding("infiniband_down", "exclude", "interconnect", None, "DOWN")]}
    assert judge(findings=down) is None
    assert judge(RankExit(0, PEER_GONE), findings=down).nodes == ("node1",)


def test_bad_numbers_wait_for_the_other_ranks_before_they_count_against_a_node():
    rank_exits = (
        RankExit(0, Failed("nan", "numerics")),
        RankExit(0, ECC),
        RankExit(0, exit_code=-11),
    )
    assert [read_rank_exit("node0", rank_exit).is_decisive for rank_exit in rank_exits] == [
        False,
        False,
        True,
    ]


def test_ranks_that_will_not_die_on_several_nodes_point_to_storage():
    stuck = [HealthFinding("unkillable", "exclude", "hang", None, "outlived SIGKILL")]
    assert judge(findings={"node0": stuck}).nodes == ("node0",)
    verdict = judge(findings={"node0": stuck, "node1": stuck})
    assert (verdict.cause, verdict.blame) == ("storage", "none")
