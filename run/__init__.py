"""What Outlast's processes must agree on about a run. Nothing here imports torch.

Each group of sub-packages imports only from those above it, and from earlier ones in its own:

- Basics: `system` (files, processes, logs), `user_code` (finding and freezing users' classes),
  `families` (model specs), `settings` and `model` (weights and arithmetic).
- What is stored: `checkpoint` (the format), `pretrained` (Hugging Face's files), `journal`, `data`,
  `schedule` (each step's settings and samples) and `saving` (commits and retention).
- Around the ranks: `link` (a rank's connection to its agent), `runtime` (its environment),
  `breakdown` (the parts of a step) and `replay` (the check for silent corruption).
- Behind the commands: `control` (starts, changes, rewinds and forks), `plan`, `tuning` and
  `evaluation`.

`api` is what a user's script calls.
"""

import time

IMPORTED_AT = time.monotonic()
"""When Outlast began to run in this process."""
