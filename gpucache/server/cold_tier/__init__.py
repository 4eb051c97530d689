"""The cold tier package."""
