"""The parsers that fuzz_parsers.py feeds, and how their inputs are made."""
