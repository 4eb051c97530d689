"""The cold tier: packs of blocks in an object store or a directory. Private."""
