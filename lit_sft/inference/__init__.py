"""Generating text: the decoding loop, its KV cache, and `Assistant`."""
