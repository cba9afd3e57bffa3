"""The stored form of training state: snapshots, and the checkpoints made of them."""
