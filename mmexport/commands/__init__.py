"""Each command's arguments and printing."""
