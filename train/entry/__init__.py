"""The ways in which a rank's process begins. None imports torch before it has to."""
