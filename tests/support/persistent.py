"""Every tensor that a trainer keeps from one step to the next, found without Outlast's help."""

import torch


def persistent_tensors(trainer):
    """Gives copies of the modules' state, extra state included, and of all the optimizers'."""
    found = {}
    for number, chunk in enumerate(trainer.chunks):
        found |= {f"{number}.{name}": value for name, value in chunk.state_dict().items()}
    for outer in trainer.optimizer.chained_optimizers:
        for number, group in enumerate(outer.optimizer.param_groups):
            found[f"group {number}: step"] = group.get("step")
            for index, master in enumerate(group["params"]):
                own = {"master": master, **outer.optimizer.state[master]}
                found |= {f"group {number}, {index}: {key}": value for key, value in own.items()}
    return {
        name: torch.as_tensor(value).detach().float().cpu().clone()
        for name, value in found.items()
        if value is not None
    }


def differing(ours, theirs):
    assert ours.keys() == theirs.keys()
    return [name for name in ours if not torch.equal(ours[name], theirs[name])]
