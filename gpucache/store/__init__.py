"""The server's record of which block is in which slot of memory, and of who holds it. Private.

Nothing here does I/O or touches a block's bytes. A segment is only an id and a size, and the server
makes, copies and destroys the memory when this package tells it to. All of it runs on the server's
trio thread, without locks.

A *tier* (the host, or one GPU) has a fixed number of bytes, its *room*. The room is divided into
*segments*, and a segment into equal *slots* of one block each. A *pool* is one tenant's slots of
one size in one tier. A slot's *row* is its index in the columns of `Slots`. A block's *name* is the
id of its *keyspace* (a tenant and a contract) followed by its key. Its *stamp* orders it for
eviction.

The server imports only `memory_store` and `types`. It reads the records in `types`, and changes
nothing except through `MemoryStore` and these of its attributes:

- `contents` answers what is stored, and `events` tells of each change to that.
- `holders`, from `leases`, has the clients and the segments that they map.
- `room` says which segments to make and destroy, and `moves` which blocks to copy.
- `forms` has the forms and checksums of a lease's blocks.
- `reuse` estimates the hits at other sizes of memory.

Behind those:

- `leases` has the leases' records, states and bounds, and `tenants` the quotas and counters.
- `blocks` finds, publishes and drops blocks. It keeps them in `slots`, and finds them through
  `keyspaces`. `lifetimes` keeps, expires and labels them.
- `allocator` finds slots in the `tiers`, and `eviction` chooses the blocks that give theirs up.
- `recent_misses` lets a block that is looked up again count as one miss.
- `cleanup` drops many blocks in short steps, and `accounts` counts the bytes for the status report.
"""
