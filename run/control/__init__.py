"""Starting a run, and altering it by hand with changes, rewinds and forks."""
