"""The language model: building it, loading its weights, and choosing what trains."""
