"""The replay package."""
