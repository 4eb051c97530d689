"""The model and prompt of a demo. It imports no torch, so that the parent process can hold it."""

from dataclasses import dataclass

BLOCK_TOKENS = 16
NEW_TOKENS = 24


@dataclass(frozen=True, slots=True)
class ModelPlan:
    """A model, where it runs, and its prompt. `kv_bytes` bounds the KV of prompt and answer."""

    model: str
    device: str
    device_name: str
    dtype: str
    prompt: list[int]
    kv_bytes: int

    @property
    def prefix_tokens(self) -> int:
        """The tokens that can be restored: whole blocks that leave at least one to compute."""
        return (len(self.prompt) - 1) // BLOCK_TOKENS * BLOCK_TOKENS
