"""What an engine process returns to the demo. It imports no torch, so the parent can read it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Outcome:
    """One timed generation. `prefix_digest` is a hash of the KV of the prompt's whole blocks."""

    pid: int
    first_token_s: float
    restored_tokens: int
    prefix_digest: str
    tokens: list[int]
    text: str | None
