"""Which shard is asked, and how a lost one is found again. Private."""
