#!/bin/bash
# Trains under supervision, in as many jobs as it takes:
#     sbatch [--partition=… --time=…] slurm/train.sbatch CONFIG [key=value…] [-- SCRIPT [ARG…]]
# Given one node for a run that needs more, it submits the job of the right size, and ends.
# `outlast submit` runs this script too, after checking the run on the login node.
#SBATCH --job-name=outlast
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append

if [ -n "${OUTLAST_HOST_PYTHON:-}" ]; then
    outlast=("$OUTLAST_HOST_PYTHON" -P -c 'from outlast.cli.main import main; main()')
else
    outlast=("$(command -v outlast || echo .venv/bin/outlast)")
fi

# Slurm's SIGTERM reaches the supervisor too, and the job must last until that has saved.
trap : TERM
OUTLAST_MAY_RESIZE=1 "${outlast[@]}" run "$@"
status=$?

# A supervisor that ends in order has cancelled its spare jobs. Those that run end with their agents.
if ((status > 0)); then
    timeout 60 scancel --user="$UID" --name="outlast-spare-$SLURM_JOB_ID" --state=PENDING
fi

# The supervisor died. Its agents are saving, and a sentinel then queues the next job.
if ((status > 2)); then
    for _ in {1..90}; do
        # Not squeue, which lists no step that a stepmgr holds.
        steps=$(timeout 60 scontrol show step "$SLURM_JOB_ID") &&
            [[ $steps != *Name=sentinel* ]] && break
        sleep 10 || sleep 1 # cut short by the scancel of a sentinel that is about to exit
    done
fi
exit $status
