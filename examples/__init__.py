"""Examples of users' own code. `outlast path examples` finds them in an installed package."""
