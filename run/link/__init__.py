"""The connection between a rank and its agent: the messages, their framing, and the rank's end."""
