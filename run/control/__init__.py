"""Steering a run by hand: requests, changes, rewinds and forks."""
