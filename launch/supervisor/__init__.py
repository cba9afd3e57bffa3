"""The one process that decides, and that writes the journal."""
