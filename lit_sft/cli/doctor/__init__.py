"""`lit_sft doctor`: checks of this machine, and trial runs under each strategy."""
