"""Functions from data to a decision, with no I/O and no clock."""
