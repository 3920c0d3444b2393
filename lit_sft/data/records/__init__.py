"""From a row to a `Record`, whether it is an instruction, a dialogue or raw text."""
