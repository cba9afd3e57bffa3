"""What a rank does once, between getting its place and its first step. `rank.py` has the order."""
