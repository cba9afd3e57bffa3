"""What `Tracker` costs a script and how fast it restarts it, beside torch's own tools."""
