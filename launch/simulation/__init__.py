"""Replays failures through the supervisor's own policy, and yields the journal they would leave.

`study` turns a user's question into scenarios, from `costs` and `faults`. `replay` runs one, with
`cluster` as its nodes and `training` as its ranks. It decides nothing: `RecoveryPolicy` does.
"""
