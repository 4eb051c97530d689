"""Turns a request into its reply. There is no I/O and no trio here, so the simulation can run it.

`dispatch` is the entry. It admits a request, checks with `ownership` that this shard serves the
keys, and then asks the store itself or passes the request on: a Get or ReservePut to `leasing`, a
Lookup to `lookups`, an Invalidate to `invalidation`, an operator's call to `operations`, a Sample
to `sample`, and a Watch to `feeds`. An answer that must wait is a `pending` reply, which the
connection resumes later. `replies` makes a repeated mutation apply once, and `tickets` lets lanes
and unix sockets prove who they are. `interfaces` lists all that these files need from the rest of
the server.
"""
