"""Replays failures through the supervisor's policy, and yields the journal they would leave."""
