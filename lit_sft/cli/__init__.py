"""The command line: the parser, the selection of a run, and one file for each command."""
