from .arguments import Run, Wait


def save(run: Run, wait: Wait = True) -> None:
    """Have a running run write a checkpoint now, and go on."""
    from ..run.directory import RunDirectory
    from ..run.requests import Save
    from .asking import ask

    ask(RunDirectory.existing(run), Save(), wait)
