"""The commands that use a run's checkpoints."""

import json
import math
import re
import signal
from pathlib import Path
from typing import Annotated, Literal

import typer

from ..run.errors import UserError
from ..run.system.logs import log
from ..run.text import printable, size
from .arguments import AsJson, Run, local_path

CheckpointStep = Annotated[
    int | None, typer.Option(help="The checkpoint's step. Unless given, the newest sound one.")
]


def checkpoints(run: Run, as_json: AsJson = False) -> None:
    """List a run's checkpoints and verify each. Exits with 1 if one is damaged."""
    from ..run.checkpoint.folder import list_checkpoints
    from ..run.directory import RunDirectory

    checkpoints = RunDirectory.existing(run).checkpoints
    found = list_checkpoints(checkpoints)
    if as_json:
        print(json.dumps([vars(each) for each in found]))
    else:
        for each in found:
            verdict = f"valid, {size(each.bytes)}" if each.valid else f"DAMAGED: {each.problem}"
            marks = {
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
    if not all(each.valid for each in found):
        raise typer.Exit(1)


def export(
    run: Run,
    output: Annotated[
        Path, typer.Option(metavar="DIR", parser=local_path, help="A new or empty folder.")
    ],
    step: CheckpointStep = None,
    form: Annotated[
        Literal["hf", "megatron"],
        typer.Option("--format", help="A Hugging Face Llama folder, or Megatron's torch_dist."),
    ] = "hf",
    dtype: Annotated[
        Literal["fp32", "bf16", "fp16"] | None,
        typer.Option(help="Of the stored weights. Unless given, it follows train.precision."),
    ] = None,
) -> None:
    """Write a checkpoint's weights, config and tokenizer for other programs. Needs no GPU."""

    from ..run.directory import RunDirectory

    directory = RunDirectory.existing(run)

    from ..train.convert.export import new_folder, write_model
    from ..train.convert.sources import checkpoint_weights

    settings = directory.read_settings()
    # So that scancel, like Ctrl-C, removes the unfinished folder.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        new_folder(output) as folder,
        checkpoint_weights(directory, step, log.warning) as (step, weights),
    ):
        write_model(settings, weights, step, folder, form, dtype)
    print(f"Exported step {step} to {output}")


def sample(
    run: Run,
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
    from ..run.directory import RunDirectory
    from ..train.convert.sources import checkpoint_weights
    from ..train.convert.special_tokens import SpecialTokens

    prompt = _one_prompt(text, prompt)
    if not math.isfinite(temperature):
        raise UserError(f"--temperature {temperature}: should be a finite number")
    directory = RunDirectory.existing(run)
    settings = directory.read_settings()
    special = SpecialTokens.of(settings, log.warning)
    with checkpoint_weights(directory, step, log.warning) as (_, weights):
        from ..train.convert.single_process import start_single_process

        settings, device = start_single_process(settings)

        from ..train.convert.sampling import continue_text, load_model

        model = load_model(settings, weights, device)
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
