#!/bin/bash
# Works every node's GPUs, in the run's image, and excludes from later runs each node that fails:
#     sbatch --nodes=132 --gpus-per-node=8 slurm/burn-in.sbatch CONFIG [key=value…] [--seconds 600]
#SBATCH --job-name=outlast-burn-in
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill

exec "$(command -v outlast || echo .venv/bin/outlast)" burn-in "$@"
