"""Where a step's time goes: which steps the ranks measure, and how their times are combined."""
