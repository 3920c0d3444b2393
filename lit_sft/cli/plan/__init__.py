"""`lit_sft plan`: what each strategy would need, and which layout of the devices to choose."""
