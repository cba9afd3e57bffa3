"""What runs beside the training loop and is not training itself. `base.py` lists the hooks."""
