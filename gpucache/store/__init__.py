"""The server's record of which block is in which slot of memory, and of who holds it. Private.

Nothing here does I/O, reads a clock or touches a block's bytes. A segment is only an id and a size,
and the server makes, copies and destroys the memory when this package tells it to. All of it runs
on the server's trio thread, without locks, except for `hit_curve`, which has no shared state.

A *tier* (the host, or one GPU) has a fixed number of bytes, its *room*. The room is divided into
*segments*, and a segment into equal *slots* of one block each. A *pool* is one tenant's slots of
one size in one tier. A slot's *row* is its index in the columns of `Slots`. A block's *name* is the
id of its *keyspace* (a tenant and a contract) followed by its key. Its *stamp* orders it for
eviction.

- `memory_store` is the entry point, and runs each lease from `open` to its end. `leases` has the
  records, `holders` the clients, and `credits` and `tenants` the bounds on what they hold.
- `blocks` finds, allocates, publishes and drops blocks. It keeps them in `slots`, and finds them
  through `keyspaces` and `index`.
- `tier` decides which segments exist and which pool has each; `segments` has the records.
  `eviction` chooses the blocks that give up their slots, from each pool's `eviction_queue`.
- `promotion` plans the copies between the host and a GPU, and `cleanup` drops many blocks in short
  steps.
- `accounts` counts the bytes for the status report. `hit_curve` predicts the hits of a trace.
"""
