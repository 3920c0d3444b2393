"""Reading LLaMA-Factory's commands, options and data sets, for `lit_sft migrate`."""
