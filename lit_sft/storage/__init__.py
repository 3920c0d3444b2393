"""What is kept on disk: the run folder, checkpoints and PEFT adapters."""
