"""What `outlast tune` tries, what it records, and how it chooses. launch/tuning/ starts the ranks.

A candidate is the user's settings with a few changes. A trial is one start of a candidate's ranks.
"""
