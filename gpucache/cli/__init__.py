"""The commands, one file each. Private: the commands and their flags are the interface."""
