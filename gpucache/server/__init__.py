"""The cache server: one process, in which one trio thread owns all state.

`daemon` builds the parts from `settings` and `timings`, and runs their tasks. A request enters at
`connections`, and `requests` answers it from the store with no I/O. The slow work is done by tasks
below them:

- `segments` makes, moves and frees the memory behind the store.
- `cold_tier` writes blocks to an object store, and reads them back.
- `access` applies changed credentials and ACLs, and keeps the audit log.

Beside `connections`, `membership` follows the fleet's directory, `snapshot_reader` reads the
snapshots that operators send, `peers` deals with the fleet's other members, and `monitoring`
reports on the server. Worker threads copy bytes and make blocking calls, and leave every decision
to the trio thread.

The rest is small and shared: `signal` wakes tasks, `logs`, `error_counts` and `latencies` record
what happened, `quotas` turns settings into the store's quotas and `memory_plan` into a budget,
`config_file` notices a changed config, and `systemd` reports to systemd.
"""
