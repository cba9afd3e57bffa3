#!/bin/bash
# Tokenises on compute nodes. It takes the arguments of `outlast prepare`:
#     sbatch [--array=0-15] slurm/prepare.sbatch FILE… --tokenizer NAME_OR_PATH --output PREFIX
# In an array from 0, each task does a share of the files. Submitting it again resumes.
#SBATCH --job-name=outlast-prepare
#SBATCH --nodes=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

share=()
if [ -n "${SLURM_ARRAY_TASK_ID:-}" ]; then
    share=(--part "$SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT")
fi
exec "$(command -v outlast || echo .venv/bin/outlast)" prepare "$@" "${share[@]}"
