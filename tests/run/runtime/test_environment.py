import resource

from outlast.launch.policy.limits import learned_limit
from outlast.run.runtime.environment import (
    allow_pinned_memory,
    training_environment,
    watch_environment,
)
from outlast.run.settings import load_settings


def test_a_rank_exits_on_a_network_error_before_it_counts_as_hung():
    settings = load_settings("llama3-30b")
    # ProcessGroupNCCL's watchdog sleeps four times this.
    asleep = 4 * int(watch_environment(settings)["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"]) / 1000
    assert asleep < learned_limit(0.1) / 2


def test_a_login_shells_limit_on_pinned_memory_is_lifted():
    _, most = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, most))
    allow_pinned_memory()
    assert resource.getrlimit(resource.RLIMIT_MEMLOCK) == (most, most)


def test_only_a_pipeline_gets_large_chunks():
    with_stages, without = (
        training_environment(load_settings(recipe), "cuda")
        for recipe in ("llama3-30b", "llama3-8b")
    )
    assert with_stages["NCCL_P2P_NET_CHUNKSIZE"] == "2097152"
    assert "NCCL_P2P_NET_CHUNKSIZE" not in without
