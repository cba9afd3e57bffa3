from pathlib import Path
from typing import Annotated, Literal

import typer

from ..run.system.logs import log
from .arguments import Run, local_path

Step = Annotated[
    int | None, typer.Option(help="The checkpoint's step. Unless given, the newest sound one.")
]


def export(
    run: Run,
    output: Annotated[
        Path, typer.Option(metavar="DIR", parser=local_path, help="A new or empty folder.")
    ],
    step: Step = None,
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
    import signal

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
