"""The model without torch: its table of weights, its arithmetic, and how ranks share it."""
