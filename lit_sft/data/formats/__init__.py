"""From a data file to its rows, whatever its format, encoding and compression."""
