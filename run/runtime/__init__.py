"""What a rank's process needs from its machine: devices, variables, mounts and compiled kernels."""
