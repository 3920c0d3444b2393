"""The modules that take the place of transformers' and peft's own, and that run on `ops`."""
