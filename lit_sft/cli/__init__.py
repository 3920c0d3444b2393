"""The command line: the parser, which run is meant, and one file for each command."""
