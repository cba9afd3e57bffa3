"""A rank's link to its agent."""
