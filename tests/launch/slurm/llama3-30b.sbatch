#!/bin/bash
#SBATCH --job-name=llama3-30b
#SBATCH --nodes=120-129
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

# Tells the journal of a failure: with the frozen code, or else with the installed.
outlast_first_path=${PYTHONPATH:-}
outlast_exit() {
    local status=$? last path
    set +eu
    ((status)) || exit 0
    last=$(tail -n 1 /project/runs/llama3-30b/jobs/"$SLURM_JOB_ID.log" | head -c 2000)
    for path in /project/runs/llama3-30b/jobs/0001/code${outlast_first_path:+:$outlast_first_path} "$outlast_first_path"; do
        OUTLAST_SUBMISSION=/project/runs/llama3-30b/jobs/0001 OUTLAST_LAST_LINE=$last PYTHONPATH=$path \
            /venv/python -P -m outlast.launch.slurm.ending /project/runs/llama3-30b/jobs/0001 "$1" $status && break
    done
    exit $status
}
set -e

trap 'outlast_exit slurm.setup' EXIT
module load cuda

trap 'outlast_exit outlast' EXIT
trap : TERM
export OUTLAST_SUBMISSION=/project/runs/llama3-30b/jobs/0001
export OUTLAST_HOST_PYTHON=/venv/python
export PYTHONPATH=/project/runs/llama3-30b/jobs/0001/code${PYTHONPATH:+:$PYTHONPATH}
bash /project/runs/llama3-30b/jobs/0001/code/outlast/slurm/train.sbatch /project/runs/llama3-30b/jobs/0001/settings.yaml
