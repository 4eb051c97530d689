"""The status package."""
