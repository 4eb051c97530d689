"""Decides which shards a call goes to, and what happens when one fails. The package is private.

`sharded_client.py` is the entry. Each call follows the same three steps.

- Its keys are split by owner. `owners.py` defines that interface, and implements it for one server.
  `fleet.py` implements it for a fleet, with one epoch's table from `routes.py` and a bounded pool
  from `connections.py`.
- Each shard's part needs a connection. `shard_connection.py` dials and redials in the background,
  and `breaker.py` decides whether a caller waits for that.
- The parts run at the same time, on the client's thread pool where they must block.

`lookup.py` is a lookup. For a get or a put, `plan.py` says which sources to ask, such as a local
server before the fleet, and `executor.py` runs that plan and joins the parts into one prefix.
`leases.py` runs one shard's part, and hands each lease to a data path. `backfill.py` copies the
fleet's hits to the local server. Commits and invalidations go through `mutation.py`, which retries
those that `ledger.py` has numbered.

A shard's failure is counted and gives a shorter prefix. Only a mistake, an `Error`, reaches the
caller. Sockets are reached through the context's `Network`, and time and threads through its
`Scheduler`, so the simulation runs this code unchanged.

In a forked child, `after_fork` on each object closes the inherited FDs and replaces locks and
threads. The child keeps the routes, and connects at its first call.
"""
