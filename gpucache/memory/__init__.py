"""Segments, mappings, and the budget that counts them. Private."""
