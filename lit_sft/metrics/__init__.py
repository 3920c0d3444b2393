"""The scores of generated text, as torchmetrics classes."""
