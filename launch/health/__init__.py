"""Finds out whether a node is fit to train, and says why not in `findings`.

`monitor` watches a node through `gpus` and `gpu_rules`, `infiniband`, `host` and `dcgm`. In each,
the functions that sample do the I/O, and those that judge are pure. `burn_in` and `pair_test` put
nodes under load, and `inspection` is the one look that `outlast health` takes.
"""
