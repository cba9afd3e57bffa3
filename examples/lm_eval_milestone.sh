#!/bin/bash
#SBATCH --job-name=lm-eval --gpus=1 --time=4:00:00
# Scores a milestone with lm-eval, and hands the scores back to its run. In the run's settings:
#
#   checkpoint:
#     milestone_every_steps: 10000
#     milestone_command: [sbatch, /path/to/lm_eval_milestone.sh, --tasks, "hellaswag,arc_easy"]
#
# Without Slurm, leave out `sbatch`. The options go to lm-eval, which needs an environment of its
# own: `pip install 'lm-eval[hf]'` there, and set LM_EVAL to its `lm_eval`.
set -euo pipefail

# Outlast adds the run's folder, the step and the checkpoint's folder after your options.
options=("${@:1:$#-3}")
run=${*: -3:1} step=${*: -2:1}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

outlast export "$run" --step "$step" --output "$work/model"
"${LM_EVAL:-lm_eval}" --model hf --model_args "pretrained=$work/model" \
    --output_path "$work/results" "${options[@]}"

# lm-eval's {"arc_easy": {"acc,none": 0.61, "acc_stderr,none": 0.01}} becomes arc_easy/acc=0.61.
python3 - "$work"/results/*/results_*.json >"$work/scores" <<'PYTHON'
import json, math, sys

for task, results in json.load(open(sys.argv[1]))["results"].items():
    for key, value in results.items():
        is_score = "," in key and "_stderr," not in key and isinstance(value, (int, float))
        if is_score and math.isfinite(value):
            print(f"{task}/{key.removesuffix(',none')}={value}")
PYTHON
mapfile -t scores <"$work/scores"
outlast score "$run" --step "$step" -- "${scores[@]}"
