"""DeepSpeed's ZeRO: the strategy, its JSON config, and access to its optimizer state."""
