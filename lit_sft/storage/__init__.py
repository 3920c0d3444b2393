"""What lit_sft keeps on disk: runs, checkpoints, PEFT adapters, and results."""
