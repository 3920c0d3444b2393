"""The Lightning classes. Start at module.py."""
