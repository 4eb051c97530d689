"""One shard: who may do what, and the trio tasks that serve it. Private."""
