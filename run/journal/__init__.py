"""The journal: append-only JSON Lines, one segment for each supervisor that the run has had."""
