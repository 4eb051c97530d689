"""Decides whether a contract's blocks are still worth packing. No I/O. Any thread."""

SAMPLE_BLOCKS = 64
PAUSE_BLOCKS = 1 << 16


class Overflows:
    """How often one contract's blocks have lately not fitted their packed form.

    A block that overflows moves twice, so packing pauses once most do. It is tried again much
    later, in case a few odd prompts were the cause. There is no lock, since a lost update only
    shifts the moment of a decision.
    """

    def __init__(self) -> None:
        self._tried = self._overflowed = self._paused_blocks = 0

    @property
    def should_pack(self) -> bool:
        return self._paused_blocks <= 0

    def note_raw(self, blocks: int) -> None:
        self._paused_blocks -= blocks

    def note_packed(self, blocks: int, overflowed: int) -> None:
        """`overflowed` of these did not fit."""
        self._tried, self._overflowed = self._tried + blocks, self._overflowed + overflowed
        if self._tried >= SAMPLE_BLOCKS:
            if 2 * self._overflowed > self._tried:
                self._paused_blocks = PAUSE_BLOCKS
            self._tried = self._overflowed = 0
