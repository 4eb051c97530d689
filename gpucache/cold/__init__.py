"""The cold tier's format, records and decisions: blocks in a bucket or a directory. Private.

Blocks are stored in immutable, encrypted *packs*, each a payload and a manifest. A *tombstone*
records an invalidation, a flush or an erasure, and a *renewal* that packs were in use. This package
starts no tasks: `gpucache.server.cold_tier` runs it, and keeps its blocking calls on worker
threads.

- `format` defines the stored objects, and `keyring` the keys that seal them.
- To write, `backlog` queues the keys of new blocks, and `pack` seals and publishes their bytes.
- To read, `catalog` says which pack has a block, through `fingerprint_index`, and `pack` reads and
  verifies it. `loading` turns what the store lists into the catalog's records.
- `reclaim` chooses the packs to delete or renew. `orphans` finds the objects that it never will,
  and `repair` removes those that are damaged.
- `window` sizes the reads and the writes under way to the store's speed.
- `stores` has the bucket and the directory behind one interface, and `faults` how they fail.
"""
