"""What Outlast's processes must agree on about a run. Nothing here imports torch.

The sub-packages build on each other in this order: `system` (files, processes, logs), `settings`,
`model` (weights and arithmetic), `checkpoint` (the stored format), `pretrained` (Hugging Face's
files), `journal`, `data`, `schedule` (each step's settings and samples), `saving` (commits and
retention), and then `control` (starts, changes, rewinds and forks) and `plan`. `link` connects a
rank to its agent, `runtime` sets up a rank's environment, and `api` is what a user's script calls.
"""

import time

IMPORTED_AT = time.monotonic()
"""When Outlast began to run in this process."""
