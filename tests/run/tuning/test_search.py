import math
import random

import pytest

from outlast.run.runtime.environment import training_environment
from outlast.run.settings import load_settings
from outlast.run.settings.kernels import check_kernels
from outlast.run.settings.loading import checked
from outlast.run.tuning.candidates import CHOICES, TUNED, Candidates, with_changes
from outlast.run.tuning.record import Machine
from outlast.run.tuning.search import Search
from outlast.run.tuning.standings import MOST_STARTS, STARTS, TOLERANCES, choose, standings
from support.tuning import CPU, H100, failed, timed

TOY = Candidates.on(CPU, load_settings("toy", ["cluster.ranks_per_node=4"]))
TENSOR, PIPELINE = {"parallel.tensor": 2}, {"parallel.pipeline": 2}


def search(time, recorded=(), choices=(), candidates=TOY, layouts=3):
    """Gives the chosen changes, and the trials that had to be made."""
    made = []

    def counted(changes):
        made.append(time(changes))
        return made[-1]

    best = choose(Search(candidates, recorded, counted).run(layouts, choices))
    return best and best.changes, made


def test_a_cpu_tries_the_simplest_layouts_first():
    assert TOY.layouts(3) == [{}, TENSOR, PIPELINE]


def test_an_unlisted_card_gets_only_layouts_that_fit_its_memory():
    def layouts(gib):
        machine = Machine("cuda", "A new card", gib * 2**30, 96, False, H100.software)
        return Candidates.on(machine, load_settings("llama3-30b")).layouts(3)

    assert layouts(2) == []
    assert len(layouts(40)) == 3 and layouts(40) != layouts(180)


def test_the_30b_tries_every_choice_and_each_candidate_is_a_valid_run_of_the_same_batch():
    settings = load_settings("llama3-30b")
    roomy = Machine("cuda", "NVIDIA B200", 180 * 2**30, 96, False, H100.software)
    candidates = Candidates.on(roomy, settings)
    _, made = search(lambda changes: timed(changes, 1), choices=CHOICES, candidates=candidates)
    tried = {key for trial in made for key in trial.changes}
    assert {"train.micro_batch", *TUNED[-4:]} <= tried <= set(TUNED)
    for trial in made:
        changed = checked(with_changes(settings, trial.changes).model_dump(mode="json"))
        check_kernels(changed)
        assert (changed.tokens_per_step, changed.ranks) == (settings.tokens_per_step, 1024)


def test_choices_that_can_change_nothing_are_not_tried():
    alone = Candidates.on(CPU, load_settings("toy"))
    assert [choice for choice in CHOICES if alone.around({}, choice)] == ["micro_batch"]


def test_the_norm_kernels_reach_transformer_engine(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def variables(*overrides):
        found = training_environment(load_settings("llama3-30b", overrides), "cuda")
        return {name for name, value in found.items() if "USE_CUDNN" in name and value == "1"}

    assert variables() == set()
    both = {"NVTE_NORM_FWD_USE_CUDNN", "NVTE_NORM_BWD_USE_CUDNN"}
    assert variables("train.norm_kernels=cudnn") == both


def gains(changes):
    """TP 2 and a larger micro-batch help, and all else does harm."""
    helpful = {("parallel.tensor", 2), ("train.micro_batch", 8)}
    return timed(changes, math.prod(0.8 if c in helpful else 1.1 for c in changes.items()))


def test_the_gains_of_a_layout_and_a_choice_add_up():
    chosen, made = search(gains, choices=CHOICES)
    assert chosen == TENSOR | {"train.micro_batch": 8}
    assert [trial.changes for trial in made].count(chosen) == STARTS


def test_from_any_point_it_resumes_with_just_the_trials_that_are_left():
    chosen, whole = search(gains, choices=CHOICES)
    for cut in range(len(whole) + 1):
        assert search(gains, whole[:cut], CHOICES) == (chosen, whole[cut:])


@pytest.mark.parametrize(("gain", "least", "most"), [(0, 0, 0.04), (0.15, 0.95, 1)])
def test_noise_seldom_unseats_the_present_settings_and_a_real_gain_does(gain, least, most):
    """Six layouts, and starts that differ by 3%. The fastest single start would win 5 in 6."""
    luck, layouts = random.Random(1), TOY.layouts(6)

    class Ranked(Candidates):
        def layouts(self, count):
            return layouts

    def time(changes):
        return timed(changes, luck.gauss(1 - gain * (changes == TENSOR), 0.03))

    chosen = [search(time, candidates=Ranked(TOY.present, TOY.card))[0] for _ in range(300)]
    assert least <= sum(map(bool, chosen)) / 300 <= most


def test_a_gain_is_found_although_the_machine_speeds_up_by_more_meanwhile():
    load = (1 + 3 * 0.8**trial for trial in range(99))

    def time(changes):
        return timed(changes, next(load) * (0.8 if changes == TENSOR else 1))

    chosen, made = search(time, layouts=2)
    assert (chosen, len(made)) == (TENSOR, 2 * MOST_STARTS)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("figure", ["loss", "grad_norm"])
def test_a_faster_candidate_is_chosen_only_within_the_tolerance(precision, figure):
    def chosen(value):
        trials = [timed({}, 1, 1.0, 1.0), timed(TENSOR, 0.5, **{"loss": 1.0, figure: value})]
        return choose(standings(trials * STARTS, precision)).changes

    allowed = getattr(TOLERANCES[precision], figure)
    assert chosen(1 + 0.9 * allowed) == TENSOR
    assert chosen(1 + 1.1 * allowed) == chosen(1 - 1.1 * allowed) == chosen(None) == {}


def test_a_finalist_that_fails_once_is_not_chosen():
    fates = iter([timed(TENSOR, 0.5), failed(TENSOR, "hung")])
    chosen, _ = search(lambda changes: next(fates) if changes == TENSOR else timed(changes, 1))
    assert chosen == {}


def test_one_death_of_the_present_settings_does_not_give_their_place_to_slower_ones():
    _, made = search(lambda changes: timed(changes, 1 + len(changes)), [failed({})])
    assert choose(standings([failed({}), *made], "fp32")).changes == {}


def test_without_the_present_settings_the_majority_says_which_loss_is_right():
    def time(changes):
        if changes == TENSOR:
            return timed(changes, 0.1, loss=6.0)
        return timed(changes, len(changes)) if changes else failed({}, "out_of_memory")

    assert search(time, layouts=4)[0] == PIPELINE
    assert search(failed)[0] is None
