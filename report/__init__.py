"""What the journal means."""
