"""`plan` and `simulate` with --rates-from, and which records a tuning takes up."""

import json

import msgspec
import pytest

from outlast.run.settings import load_settings
from outlast.run.tuning.record import Record, TuningFolder, recorded_settings
from support.in_process import in_process, outlast
from support.tuning import CPU, H100, failed, timed


def record_of(recipe, machine, *trials, overrides=()):
    settings = recorded_settings(load_settings(recipe, overrides))
    return Record(settings, machine, {"code": "a"}, list(trials))


def plan(*arguments):
    return json.loads(outlast("plan", *arguments, "--json").stdout)


@pytest.fixture
def tuned(tmp_path):
    wrong = timed({"parallel.overlap_data": False}, 1.0, loss=9.0)
    trials = timed({}, 4.0), timed({"train.norm_kernels": "cudnn"}, 3.8), wrong
    TuningFolder(tmp_path).write(record_of("llama3-30b", H100, *trials))
    return tmp_path


def test_plan_gives_the_measured_step_for_settings_that_were_timed(tuned):
    for overrides, seconds in [((), 4.0), (("train.norm_kernels=cudnn", "optimizer.lr=1"), 3.8)]:
        found = plan("llama3-30b", *overrides, "--rates-from", tuned)["estimate"]
        assert (found["source"], found["step_seconds"]) == ("measured", seconds)
        parts = [found["step"][name] for name in ("compute", "communication", "bubble")]
        assert sum(parts) == pytest.approx(seconds)
    said = in_process("plan", "llama3-30b", "--rates-from", tuned / "record.json")
    assert "the step is measured in" in said and "in estimated proportions" in said
    assert "%   scaled" in said


@pytest.mark.parametrize("other", ["train.global_batch=2048", "parallel.overlap_data=false"])
def test_other_settings_are_scaled_by_the_estimates_and_never_by_a_wrong_candidate(tuned, other):
    here, there = (plan("llama3-30b", *each)["estimate"] for each in ([], [other]))
    found = plan("llama3-30b", other, "--rates-from", tuned)["estimate"]
    assert (here["source"], found["source"]) == ("estimated", "scaled")
    assert found["step_seconds"] == pytest.approx(4 * there["step_seconds"] / here["step_seconds"])


def test_a_device_with_no_estimate_scales_by_flops_and_ranks_no_other_layout(tmp_path):
    two = ["cluster.ranks_per_node=2"]
    TuningFolder(tmp_path).write(record_of("toy", CPU, timed({}, 0.5), overrides=two))
    layouts = plan("toy", *two, "--rates-from", tmp_path)["layouts"]
    assert [each["source"] for each in layouts] == ["measured", None, None, None]
    found = plan("toy", "--rates-from", tmp_path)["estimate"]
    assert (found["source"], found["step_seconds"], found["step"]) == ("scaled", 1.0, None)


def test_simulate_takes_the_step_and_says_where_from(tuned):
    def step(*more):
        command = "simulate", "llama3-30b", "--days=0.05", "--rates-from", tuned, "--json"
        return json.loads(outlast(*command, *more).stdout)["assumptions"]["costs"]["step"]

    assert step() == {"seconds": 4.0, "source": f"measured in {tuned}, on {H100.name}"}
    assert step("train.global_batch=2048")["source"].startswith("scaled from 4 s")
    assert step("--assume", "step=7") == {"seconds": 7.0, "source": "given"}


def test_rates_that_do_not_apply_are_refused(tuned, tmp_path_factory):
    def refusal(*arguments, source=tuned):
        return in_process("plan", *arguments, "--rates-from", source, status=2)

    assert "it measured bf16" in refusal("llama3-30b-fp8")
    assert "was measured on the NVIDIA H100" in refusal("llama3-30b", "--gpu=b200")
    other = TuningFolder(tmp_path_factory.mktemp("other"))
    assert "should be a run's folder" in refusal("toy", source=other.root)
    other.write(record_of("toy", CPU, failed({})))
    assert "none of its candidates" in refusal("toy", source=other.root)
    other.record.write_text('{"settings": ')
    assert "is damaged" in refusal("toy", source=other.root)


def test_a_record_names_the_settings_hardware_and_code_that_differ():
    replace, record = msgspec.structs.replace, record_of("toy", CPU)
    stored = msgspec.json.decode(msgspec.json.encode(record), type=Record)
    elsewhere = ["run.dir=/other", "wandb.mode=offline", "watchdog.hang_seconds=9"]
    for other, differences in [
        (record_of("toy", CPU, overrides=elsewhere), []),
        (record_of("toy", CPU, overrides=["model.ffn=64"]), ["model.ffn"]),
        (record_of("toy", replace(CPU, name="another")), ["hardware"]),
        (record_of("toy", replace(CPU, software={"torch": "3"})), ["torch"]),
        (replace(record, conditions={"code": "b"}), ["code"]),
    ]:
        assert other.differences(stored) == differences
