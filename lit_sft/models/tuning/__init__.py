"""Choosing which parameters train: LoRA or full fine-tuning, and the rows of single tokens."""
