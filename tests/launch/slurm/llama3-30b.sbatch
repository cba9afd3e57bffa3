#!/bin/bash
#SBATCH --job-name=llama3-30b
#SBATCH --nodes=120-132
#SBATCH --gpus-per-node=8
#SBATCH --account=lab
#SBATCH --time=4:00:00
#SBATCH --time-min=60
#SBATCH --mail-user=me
#SBATCH --mail-type=FAIL
#SBATCH --chdir=/project
#SBATCH --output=/project/runs/llama3-30b/jobs/%j.log
#SBATCH --open-mode=append
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH "--constraint=h100&ib"
set -e

# slurm.setup
module load cuda

export OUTLAST_SUBMISSION=/project/runs/llama3-30b/jobs/0001
export OUTLAST_HOST_PYTHON=/venv/python
export PYTHONPATH=/project/runs/llama3-30b/jobs/0001/code${PYTHONPATH:+:$PYTHONPATH}
exec bash /project/runs/llama3-30b/jobs/0001/code/outlast/slurm/train.sbatch /project/runs/llama3-30b/jobs/0001/settings.yaml
