"""What a run is: its settings, arithmetic, directory, journal and checkpoint format."""
