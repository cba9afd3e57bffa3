import json

import typer

from .arguments import AsJson, Run


def checkpoints(run: Run, as_json: AsJson = False) -> None:
    """List a run's checkpoints and verify each. Exits with 1 if one is damaged."""
    from ..run.checkpoint.listing import list_checkpoints
    from ..run.directory import RunDirectory
    from ..run.text import size

    checkpoints = RunDirectory.existing(run).checkpoints
    found = list_checkpoints(checkpoints)
    if as_json:
        print(json.dumps([vars(each) for each in found]))
    else:
        for each in found:
            verdict = f"valid, {size(each.bytes)}" if each.valid else f"DAMAGED: {each.problem}"
            kept = ", kept for good" * each.kept + ", pinned" * each.pinned
            kept += ", held for its job" * each.held
            print(f"step {each.step:<9} {each.path}  {verdict}{kept}")
        if not found:
            print("no checkpoints yet")
        if aside := len(list(checkpoints.rewound.glob("*/*"))):
            print(f"{aside} more, set aside by rewinds, lie in {checkpoints.rewound} until deleted")
    if not all(each.valid for each in found):
        raise typer.Exit(1)
