"""The emulated GPU: stand-ins for NVIDIA's libraries, on which torch's real CUDA code runs.

It is a test tool. `scripts/emulate-gpu` starts a command on it, and docs/emulated-gpu.md says what
it can and cannot show.

These behave as on a GPU:

- torch's own CUDA code checks each call's arguments, chooses a kernel and allocates the results.
- A stream runs in order, and only events order two streams. The host can run 1,024 launches ahead.
  Only copies of pinned memory are asynchronous.
- NCCL's operations move real data, and block on a dead, stopped or mismatched peer until they are
  aborted.
- User buffers wait for their group, but move no data.
- A process that was forked after CUDA started cannot use it. Memory runs out, and contexts show in
  NVML.
"""
