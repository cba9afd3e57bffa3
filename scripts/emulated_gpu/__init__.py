"""The emulated GPU: stand-ins for NVIDIA's libraries, on which torch's real CUDA code runs.

It is a test tool. `scripts/emulate-gpu` starts a command on it, and docs/emulated-gpu.md says what
it can and cannot show.
"""
