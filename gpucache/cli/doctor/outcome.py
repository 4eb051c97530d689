"""How a check ends, if it does not pass."""


class Failed(Exception):
    """Says the cause, and then the cure."""


class NotRun(Exception):
    """Names the missing prerequisite."""
