"""Made-up trials, for testing what `outlast tune` does with them."""

from outlast.run.tuning.record import WARM_UP_STEPS, Machine, TimedStep, Trial

CPU = Machine("cpu", "a processor", 0, 4, False, {})
H100 = Machine("cuda", "NVIDIA H100 80GB HBM3", 80 * 2**30, 96, False, {"transformer-engine": "2"})


def timed(changes, seconds, loss=5.0, grad_norm=1.0):
    """Its warm-up is slow, as a real one's is."""
    steps = [TimedStep(each, loss, grad_norm) for each in [99.0] * WARM_UP_STEPS + [seconds] * 2]
    return Trial(changes, "timed", steps, "logs", peak_flops=989e12)


def failed(changes, outcome="died"):
    return Trial(changes, outcome, [], "logs", "it failed")
