"""Users' own code: how settings name it, and how it is checked, frozen and imported."""
