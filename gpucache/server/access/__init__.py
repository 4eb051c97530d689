"""The access package."""
