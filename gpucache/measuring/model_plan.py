"""Which model to run, and on what prompt. It passes between processes, and loads no torch."""

from dataclasses import dataclass

BLOCK_TOKENS = 16
NEW_TOKENS = 24


@dataclass(frozen=True, slots=True)
class ModelPlan:
    model: str
    device: str
    device_name: str
    dtype: str
    prompt: list[int]
    kv_bytes: int  # of the prompt and the answer, at most

    @property
    def prefix_tokens(self) -> int:
        """Whole blocks, and one token left to compute."""
        return (len(self.prompt) - 1) // BLOCK_TOKENS * BLOCK_TOKENS
