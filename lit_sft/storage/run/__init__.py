"""A run: its folder, its config, its best checkpoint, and the model that it has tuned."""
