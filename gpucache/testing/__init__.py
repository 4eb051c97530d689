"""For tests of programs that use gpucache."""

from gpucache.testing.embedded import EmbeddedServer

__all__ = ["EmbeddedServer"]
