"""HostSimulation: the real client and shards on a simulated clock. See `docs/testing.md`.

- `host` builds one run from a seed and reports on it. `command` runs many seeds.
- `world` has what the parts of a run share, and `clock` decides which task or event runs next.
- `engine` calls a real Client with keys from `workload`. `operator` changes the membership.
- `shard` wraps a real store, member and dispatcher, and `controls` stands in for the rest.
- A client reaches a shard through `network`, which opens the simulated control `connection` and
  data `paths`, where faults are injected.
- `check_bytes`, `check_accounts`, `check_routing`, `check_fleet` and `check_lifetimes` keep records
  of their own, and report any broken rule to the world.

Tasks are real threads, but only one runs at a time, so no class here needs a lock. Every random
choice comes from the world's one generator, so a seed always gives the same run. A change to the
order of those choices, or to the messages that the real code sends, gives each seed another run.
"""
