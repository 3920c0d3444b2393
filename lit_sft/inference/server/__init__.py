"""OpenAI's HTTP API on the engine. It needs the extra `serve`."""
