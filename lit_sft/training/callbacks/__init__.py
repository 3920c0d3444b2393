"""What happens around the training loop: saving, scoring, reporting, stopping."""
