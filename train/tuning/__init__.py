"""The ranks of one trial of `outlast tune`. They run the real loop, with no agent and no saves."""
