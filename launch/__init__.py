"""What keeps ranks running: the supervisor, its policy, and the agents."""
