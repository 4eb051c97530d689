"""The security package."""
