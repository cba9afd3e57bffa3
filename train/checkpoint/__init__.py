"""Moving a rank's state between its device and snapshots."""
