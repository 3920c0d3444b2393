"""From data files to the batches of a step. This package does not use Lightning.

The stages, in order: `sources.py` parses the config, `source_files.py` finds the files, `formats/`
reads their rows, and `records/` turns each row into a `Record`; `reader.py` drives these last two.
`tokenize/` encodes the records in the chat format (`chat/`) and caches them, and `batches/` makes
the steps.
"""
