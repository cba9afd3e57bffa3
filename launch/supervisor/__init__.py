"""The one process per run that decides, and that alone writes the journal.

Read it from the outside in:

- `main` opens the run and handles signals. `lifecycle` takes it from `startup` to its end.
- `supervisor` is the loop: run an `attempt`, ask `launch.policy` what to do, and go again.
- An attempt is started by `launcher`, watched by `watchdog`, and journalled by `rank_events`.

Each fact has one owner, and the others ask it:

- `connections`: which agents answer.
- `nodes`: which nodes train, wait or are left out, and why.
- `replenishing`: which spare jobs wait or run. `releasing` gives nodes back.
- `cluster`: what start-up found out, which never changes.
- `checkpoints`: which checkpoints are on disk, and whether saving works.
- `mover`: whether a full-size job is to take the run over.
- `requests`: what people have asked for. `operations` serves those that leave training as it is.
- `versions`: which code and settings the ranks run, and which are on trial.
- `shutdown`: whether the run is stopping, and why.
"""
