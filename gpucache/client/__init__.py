"""What an engine calls. The package is private: import its names from `gpucache`.

`connecting` turns arguments and the environment into a `Client` (`client`). A Client gives out a
`BlockCache` (`block_cache`) for each contract, and blocks move in one of two ways:

- `BlockCache.get` and `put` move them to and from host memory, which `buffers` checks. These calls
  block, and `aio` has them for asyncio programs.
- `BlockCache.register` returns a `PagedKV` (`paged_kv`), which moves them to and from the engine's
  own pages in the background. The engine follows each load or save through a `Transfer`
  (`transfer`). The folder `pages` works out where the pages are, and does the copying.

Both ways give `routing.ShardedClient` a call with a `Memory`, which is the engine's end of it.
Routing picks the shards and turns their faults into a shorter prefix.

A load passes through these files, in this order: `paged_kv` checks it, `transfer_queue` decides
when it runs, `batch` joins it with others, `routing.transfers` takes its leases,
a data path reaches the blocks, and `page_memory` copies them into the pages.

`resources` holds what a Client must give back when it is suspended or closed. Two files serve
operators: `control_plane` changes a fleet's membership, and `suspending` suspends a server.
"""
