"""What passes between the demo and its engine processes. It loads no torch."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Outcome:
    pid: int
    first_token_s: float
    restored_tokens: int
    prefix_digest: str
    tokens: list[int]
    text: str | None
