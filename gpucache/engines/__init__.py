"""Adapters for inference engines, one file each."""
