"""Replays failures through the supervisor's own policy, and yields the journal they would leave.

`study` turns a user's question into scenarios, from `costs` and `faults`. `replay` runs one, with
`cluster` as its nodes and `training` as its ranks. Beside them, on a `timeline`, `spares` come
and go, and a shrunken run `moves`. None of this decides anything: `launch.policy` does.
"""
