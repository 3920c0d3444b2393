"""Generating text: the engine, and `Assistant` and the server that are built on it."""
