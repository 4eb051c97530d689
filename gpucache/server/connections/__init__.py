"""The connections package."""
