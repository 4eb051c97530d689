"""HostSimulation: the real client and shards on a simulated clock. See `docs/testing.md`."""
