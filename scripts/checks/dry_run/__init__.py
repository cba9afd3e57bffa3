"""Checks `outlast plan` against one true step on fake tensors."""
