"""What an engine calls. Private: import these names from `gpucache`."""
