import math
import re
from typing import Annotated

import typer

from ..run.errors import UserError
from ..run.system.logs import log
from ..run.text import printable
from .arguments import Run
from .export import Step


def sample(
    run: Run,
    text: Annotated[
        str | None, typer.Argument(metavar="[TEXT]", help="The same as --prompt.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="The text to continue.")] = None,
    step: Step = None,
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
        from ..train.convert.alone import start_alone

        settings, device = start_alone(settings)

        from ..train.convert.sampling import continue_text, load_model

        model = load_model(settings, weights, device)
    _show(prompt)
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
        _show(piece)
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


def _show(text: str) -> None:
    """An untrained model draws control characters too."""
    print(re.sub(r"[^\n\t]+", lambda line: printable(line[0]), text), end="", flush=True)
