"""The monitoring package."""
