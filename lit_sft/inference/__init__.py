"""Generating text: the engine, and `Assistant` and the server on top of it."""
