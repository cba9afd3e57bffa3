import json
from typing import Annotated

import typer

from .arguments import AsJson, Run


def norms(
    run: Run,
    step: Annotated[
        int | None, typer.Option(help="Show the norms that were recorded at this step instead.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Have a running run measure each layer's gradient and weight norms, and show them."""
    import contextlib
    import sys

    from ..run.directory import RunDirectory
    from ..run.errors import UserError
    from ..run.journal.events import Norms
    from ..run.journal.reading import read_events, read_state
    from ..run.model.weights import by_layer
    from ..run.requests import Norms as Request
    from .asking import ask

    directory = RunDirectory.existing(run)
    if step is None:
        with contextlib.redirect_stdout(sys.stderr):
            done = ask(directory, Request(), wait=True)
        if not done or (found := read_state(directory.journal).norms) is None:
            return
    else:
        recorded = {e.step: e for e in read_events(directory.journal) if isinstance(e, Norms)}
        if step not in recorded:
            nearest = sorted(sorted(recorded, key=lambda each: abs(each - step))[:10])
            raise UserError(
                f"no norms were recorded at step {step}. "
                + (f"These steps have them: {', '.join(map(str, nearest))}. " if nearest else "")
                + "numerics.norms_every_steps records them as the run goes."
            )
        found = recorded[step]
    if as_json:
        print(
            json.dumps({"step": found.step, "gradients": found.gradients, "weights": found.weights})
        )
        return
    gradients, weights = by_layer(found.gradients), by_layer(found.weights)
    print(f"{f'step {found.step}':<16}{'gradient':>12}{'weight':>12}")
    for layer, gradient in gradients.items():
        print(f"{layer:<16}{gradient:>12.4g}{weights[layer]:>12.4g}")
