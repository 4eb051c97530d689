"""The engine spike package."""
