"""Runs the trials of `outlast tune`, on this machine or on a Slurm job's nodes.

There is no supervisor here, so a candidate's failure is never held against a node.
"""
