"""The tcp package."""
