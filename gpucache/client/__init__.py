"""What an engine calls. The package is private: import its names from `gpucache`.

`connecting` turns arguments and the environment into a `Client` (`client`). A Client gives out a
`BlockCache` (`block_cache`) for each contract, and blocks move in one of two ways:

- `BlockCache.get` and `put` move them to and from host memory, which `buffers` checks. These calls
  block.
- `BlockCache.register` returns a `PagedKV` (`paged_kv`), whose worker threads move them to and from
  the engine's own pages. The engine follows each load or save through a `Transfer` (`transfer`).
  The folder `pages` works out where the pages are, and does the copying.

Both ways ask `routing.ShardedClient` for leases, and give it a `Mover`: a function that copies one
lease's blocks. Routing picks the shards and turns their faults into a shorter prefix. This package
supplies the memory at the engine's end.

`resources` holds what a Client must give back when it is suspended or closed. Two files serve
operators: `control_plane` changes a fleet's membership, and `suspending` suspends a server.
"""
