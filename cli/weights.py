"""The commands that use a run's checkpoints."""

import json
import math
import re
import signal
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from ..run.errors import UserError
from ..run.system.logs import log
from ..run.text import printable, size
from .arguments import AsJson, Run, local_path

RunOrCheckpoint = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's directory, or a checkpoint's folder.")
]
CheckpointStep = Annotated[
    int | None, typer.Option(help="The checkpoint's step. Unless given, the newest sound one.")
]


def checkpoints(run: Run, as_json: AsJson = False) -> None:
    """List a run's checkpoints and verify each. Exits with 1 if one is damaged or spoiled."""
    from ..run.directory import RunDirectory
    from ..run.journal.unchecked import describe_gaps
    from ..run.saving.listing import list_with_coverage

    directory = RunDirectory.existing(run)
    checkpoints, found = directory.checkpoints, list_with_coverage(directory)
    if as_json:
        print(json.dumps([asdict(each) for each in found]))
    else:
        for each in found:
            verdict = f"valid, {size(each.bytes)}" if each.valid else f"DAMAGED: {each.problem}"
            marks = {
                "SPOILED, and set aside at the next start": each.spoiled,
                "checked": each.checked_by_peers,
                "checked without peers": each.checked and not each.checked_by_peers,
                f"partly checked (not {describe_gaps(each.unchecked)})": bool(each.unchecked),
                "kept for a rollback": each.for_rollback,
                "kept for good": each.kept,
                "pinned": each.pinned,
                "held for its job": each.held,
            }
            kept = "".join(f", {mark}" for mark, applies in marks.items() if applies)
            print(f"step {each.step:<9} {each.path}  {verdict}{kept}")
        if not found:
            print("no checkpoints yet")
        if aside := len(list(checkpoints.rewound.glob("*/*"))):
            print(f"{aside} more, set aside by rewinds, lie in {checkpoints.rewound} until deleted")
    if not all(each.valid and not each.spoiled for each in found):
        raise typer.Exit(1)


def export(
    run: RunOrCheckpoint,
    output: Annotated[
        Path, typer.Option(metavar="DIR", parser=local_path, help="A new or empty folder.")
    ],
    step: CheckpointStep = None,
    form: Annotated[
        Literal["hf", "megatron", "dcp"] | None,
        typer.Option(
            "--format",
            help="A Hugging Face folder (the default), or Megatron's torch_dist. "
            "A script's state is written for torch.distributed.checkpoint (dcp).",
        ),
    ] = None,
    dtype: Annotated[
        Literal["fp32", "bf16", "fp16"] | None,
        typer.Option(help="Of the stored weights. Unless given, it follows train.precision."),
    ] = None,
    average: Annotated[
        str | None,
        typer.Option(metavar="STEP,STEP,...", help="Export the mean of these checkpoints."),
    ] = None,
) -> None:
    """Write a checkpoint's weights, config and tokenizer for other programs. Needs no GPU."""
    from ..run.saving.averaging import MeanWeights
    from ..run.saving.locating import find_checkpoints, is_a_scripts, open_checkpoint

    averaged = _steps_to_average(average, step)
    # This comes before torch is imported.
    found = find_checkpoints(run, averaged or ([] if step is None else [step]))
    if is_a_scripts(found):
        if form not in (None, "dcp") or dtype or averaged:
            raise UserError(
                f"{run} holds a script's state, which is exported as it is, for "
                "torch.distributed.checkpoint. Leave out --format, --dtype and --average."
            )
        return _export_state(run, step, output)
    if form == "dcp":
        raise UserError("--format dcp is for a script's state. Try --format megatron.")

    from ..train.convert.export import new_folder, write_model

    # So that scancel, like Ctrl-C, removes the unfinished folder.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with new_folder(output) as folder, ExitStack() as stack:
        steps: list[int | None] = [*averaged] if averaged else [step]
        opened = [stack.enter_context(open_checkpoint(run, each)) for each in steps]
        last = opened[-1]
        weights = MeanWeights(opened) if averaged else last.weights
        write_model(last.settings, weights, last.step, folder, form or "hf", dtype, averaged)
    what = f"the mean of steps {', '.join(map(str, averaged))}" if averaged else f"step {last.step}"
    print(f"Exported {what} to {output}")
    return None


def _export_state(run: str, step: int | None, output: Path) -> None:
    from ..run.saving.locating import verified_checkpoint
    from ..run.system.logs import log
    from ..train.convert.export import new_folder
    from ..train.script.export import write_state

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with new_folder(output) as folder, verified_checkpoint(run, step, log.warning) as reader:
        write_state(reader, folder)
    print(f"Exported step {reader.checkpoint.manifest.step} to {output}")


def _steps_to_average(text: str | None, step: int | None) -> list[int]:
    if text is None:
        return []
    if step is not None:
        raise UserError("give either --step or --average")
    if not re.fullmatch(r"\s*[0-9]{1,12}\s*(,\s*[0-9]{1,12}\s*)+", text):
        raise UserError(f"--average {text}: should list two or more steps, as in 800,900,1000")
    steps = sorted(map(int, text.split(",")))
    if len(set(steps)) < len(steps):
        raise UserError(f"--average {text}: names a step twice")
    return steps


def sample(
    run: RunOrCheckpoint,
    text: Annotated[
        str | None, typer.Argument(metavar="[TEXT]", help="The same as --prompt.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="The text to continue.")] = None,
    step: CheckpointStep = None,
    tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add.")] = 100,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.8,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Decides the draws.")] = 1,
) -> None:
    """Print a prompt, and its continuation by a checkpoint."""
    from ..run.saving.locating import open_checkpoint
    from ..train.convert.special_tokens import SpecialTokens

    prompt = _one_prompt(text, prompt)
    if not math.isfinite(temperature):
        raise UserError(f"--temperature {temperature}: should be a finite number")
    with open_checkpoint(run, step) as opened:
        special = SpecialTokens.of(opened.settings, log.warning)

        from ..train.convert.single_process import start_single_process

        settings, device = start_single_process(opened.settings)

        from ..train.convert.sampling import continue_text, load_model

        model = load_model(settings, opened.weights, device)
    _show_generated(prompt)
    for piece in continue_text(
        model,
        special.tokenizer,
        prompt,
        stops=special.stops,
        window=settings.train.seq_len,
        count=tokens,
        temperature=temperature,
        seed=seed,
    ):
        _show_generated(piece)
    print()


def _one_prompt(*given: str | None) -> str:
    prompts = [prompt for prompt in given if prompt is not None]
    if len(prompts) != 1:
        raise UserError('give one prompt, as in `outlast sample RUN --prompt "Once upon"`')
    try:
        prompts[0].encode()
    except UnicodeEncodeError:
        raise UserError("the prompt is not valid UTF-8") from None
    return prompts[0]


def _show_generated(text: str) -> None:
    """Prints text as it comes, escaping the control characters that an untrained model draws."""
    print(re.sub(r"[^\n\t]+", lambda line: printable(line[0]), text), end="", flush=True)
