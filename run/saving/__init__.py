"""When a run saves, and which of its checkpoints it commits, keeps and recovers."""
