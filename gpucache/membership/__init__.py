"""The membership package."""
