"""How a check ends, if it does not pass."""


class Failed(Exception):
    """A check found a problem. The message gives the cause, and then the remedy."""


class NotRun(Exception):
    """A check could not run. The message names what it lacks."""
