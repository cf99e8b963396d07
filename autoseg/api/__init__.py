"""The commands as functions, one to a file."""
