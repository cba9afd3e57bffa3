"""Says which devices compute wrongly, from their answers to the same questions.

Two devices do not go wrong in the same way. So an answer that two have given is right, and one
that a device alone has given beside it is wrong. Whatever looks like software blames nobody, since
a false alarm would stop or roll back a healthy run.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from ..journal.events import Answer

type Device = tuple[str, int]
"""A node, and a local rank on it."""

# Errors on more nodes than this at once come from kernels that do not repeat.
_MOST_BAD_NODES = 2
_KEPT_DEVICES, _KEPT_REPEATS = 3, 2


@dataclass(frozen=True)
class Verdict:
    """What the answers show, and of which devices."""

    finding: Literal["agreed", "outvoted", "tied", "erred_once", "unrepeatable"]
    devices: tuple[Device, ...] = ()
    evidence: tuple[str, ...] = ()

    @property
    def nodes(self) -> list[str]:
        return sorted({node for node, _ in self.devices})


def device_of(answer: Answer) -> Device:
    return answer.node, answer.local_rank


def judge(
    answers: Sequence[Answer], earlier: Sequence[Answer] = (), doubted: Collection[Device] = ()
) -> Verdict:
    """Judges one check's answers.

    `earlier` ones vote too, and their devices can be found wrong. The `doubted` devices have each
    erred once before.
    """
    asked = {answer.question for answer in answers}
    earlier = [answer for answer in earlier if answer.question in asked]
    wrong: list[Answer] = []
    lapses: list[Answer] = []
    tied: list[Answer] = []
    is_unrepeatable = False
    for question, given in _by_question([*earlier, *answers]).items():
        counts = Counter(answer.fingerprint for answer in given)
        if len(counts) == 1:
            continue
        shared = _shared(given)
        ((usual, _),) = counts.most_common(1)
        odd = [answer for answer in given if answer.fingerprint != usual]
        has_repeated = any(answer.question == question for answer in earlier)
        if not _steady_devices(given) and (shared or not has_repeated):
            is_unrepeatable = True
        elif shared:
            wrong += [answer for answer in given if answer.fingerprint not in shared]
        elif len(odd) == 1 and len(given) > 2 and device_of(odd[0]) not in doubted:
            lapses += odd
        else:
            tied += given

    asked_of = Counter(map(device_of, [*earlier, *answers]))
    errors = Counter(map(device_of, wrong))
    culprits = [device for device in errors if errors[device] + (device in doubted) > 1]
    if _is_widespread({*errors, *doubted}, asked_of.keys()):
        is_unrepeatable |= bool(errors)
        culprits = [device for device in culprits if 2 * errors[device] > asked_of[device]]
        if _is_widespread(culprits, asked_of.keys()):
            culprits = []
    if culprits:
        lines = [
            f"{_name(device)} computed wrongly: {errors[device]} of its {asked_of[device]} results "
            "differ from what at least two devices got from the same input"
            for device in sorted(culprits)
        ]
        return Verdict("outvoted", tuple(sorted(culprits)), tuple(lines))
    if is_unrepeatable:
        text = "the same input gives differing results all over, so some kernel does not repeat"
        return Verdict("unrepeatable", evidence=(text,))
    if tied:
        devices = sorted(set(map(device_of, tied)))
        text = f"{' and '.join(map(_name, devices))} got differing results from the same input"
        return Verdict("tied", tuple(devices), (f"{text}, and there is no majority",))
    errors.update(map(device_of, lapses))
    lines = [
        f"{_name(device)} got an odd result that did not come again in {asked_of[device]} tries"
        for device in sorted(errors)
    ]
    return Verdict("erred_once" if errors else "agreed", tuple(sorted(errors)), tuple(lines))


def without_peers(answers: Sequence[Answer], earlier: Sequence[Answer] = ()) -> set[Device]:
    """Gives the devices none of whose answers another device has confirmed."""
    shared = {
        question: _shared(given) for question, given in _by_question([*earlier, *answers]).items()
    }
    confirmed = (answer for answer in answers if answer.fingerprint in shared[answer.question])
    return set(map(device_of, answers)) - set(map(device_of, confirmed))


def worth_keeping(answers: Sequence[Answer], verdict: Verdict) -> list[Answer]:
    """Gives the few answers that can decide a later vote.

    Errors that have been outvoted are settled, or else each later check would count them again.
    """
    kept = []
    for given in _by_question(answers).values():
        shared = _shared(given)
        voters: Counter[int] = Counter()
        for answer, times in Counter(given).items():
            is_culprits = device_of(answer) in verdict.devices
            is_settled = verdict.finding == "outvoted" and (is_culprits or bool(shared))
            voters[answer.fingerprint] += 1
            if voters[answer.fingerprint] <= _KEPT_DEVICES and (
                answer.fingerprint in shared or not is_settled
            ):
                kept += [answer] * min(times, _KEPT_REPEATS)
    return kept


def _by_question(answers: Iterable[Answer]) -> dict[str, list[Answer]]:
    grouped = defaultdict(list)
    for answer in answers:
        grouped[answer.question].append(answer)
    return grouped


def _shared(given: Sequence[Answer]) -> set[int]:
    """Gives the fingerprints that more than one device got for a question."""
    devices = Counter(answer.fingerprint for answer in set(given))
    return {fingerprint for fingerprint, count in devices.items() if count > 1}


def _steady_devices(given: Sequence[Answer]) -> list[Device]:
    """Gives the devices that have always answered a question alike."""
    return [device for device, count in Counter(map(device_of, set(given))).items() if count == 1]


def _is_widespread(erring: Collection[Device], everyone: Collection[Device]) -> bool:
    is_everyone = len(everyone) > 1 and set(everyone) <= set(erring)
    return is_everyone or len({node for node, _ in erring}) > _MOST_BAD_NODES


def _name(device: Device) -> str:
    return f"{device[0]}'s device {device[1]}"
