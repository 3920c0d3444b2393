"""Training and evaluation: plain objects that do the work, and the Lightning classes that drive
them. Start with module.py and learner.py."""
