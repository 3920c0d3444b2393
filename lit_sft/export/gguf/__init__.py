"""Baichuan2 for llama.cpp and Ollama."""

MODEL_FILE = "model.gguf"
