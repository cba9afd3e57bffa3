"""In-memory recovery for other trainers. Each module needs its trainer, an optional extra."""
