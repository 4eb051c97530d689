"""Decides which shards a call goes to, and what happens when one fails. The package is private.

`sharded_client.py` is the entry. `owners.py` defines the interface to a client's shards, and
implements it for one server. `fleet.py` implements it for a fleet, with one epoch's table from
`routes.py` and a bounded pool from `connections.py`. `shard_connection.py` dials and redials a
shard in the background, `breaker.py` decides whether a caller waits for that, and `outage_log.py`
says when a shard goes and comes back.

`lookup.py` is a lookup, and `transfers/` a get or a put. Either has sources to ask in order:

- One server.
- A fleet, through `locator.py`. It has `search.py` ask the keys' owners where the blocks are, and
  `placement.py` choose the holders of new ones.
- A local server, in `local.py`. A member searches and fetches for its clients, with this same code.
  `read_through.py` fills any other.

Commits and invalidations go through `mutation.py`, which retries those that `ledger.py` has
numbered. `erasure.py` tells every shard. `watch.py` follows what one server holds.

A shard's failure is counted and gives a shorter prefix. Only a mistake, an `Error`, reaches the
caller. Sockets are reached through the context's `Network`, and time and threads through its
`Scheduler`, so the simulation runs this code unchanged.

In a forked child, `after_fork` on each object closes the inherited FDs and replaces locks and
threads. The child keeps the routes, and connects at its first call.
"""
