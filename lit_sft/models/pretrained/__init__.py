"""Reading a pretrained model: its config, its tokenizer and its weights."""
