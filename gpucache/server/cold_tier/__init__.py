"""Runs the cold tier inside the server. Its format and its object stores are in `gpucache.cold`.

`tier` builds the parts, which share one catalog, and runs their tasks. The dispatcher calls only
`requests`, which reads the catalog and leaves work for those tasks:

- `intake` finds the committed blocks that the store lacks, and `writer` packs and uploads them.
- `refill` reads packs back into memory.
- `tombstones` makes invalidations, flushes and erasures durable.
- `sync` lists the store, to learn what other shards have written.
- `reclaim` renews the packs that are in use, and deletes the rest.

Each of them reaches the store through `calls`, which bounds the time and tracks failures.
"""
