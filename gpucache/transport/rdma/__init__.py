"""The data path between members by RDMA: one reads straight from another's segments, through NIXL.

NIXL never runs in a server's own process; `docs/adr/0018` says why. `child` is a process with one
NIXL agent, which `agent` wraps. The server steers it through `process`, with the messages of
`orders`. `environment` configures UCX for it, and names what this machine lacks. `regions` lists
the segments that such a process may be given.

`path` is the `DataPath`, which falls back to lanes. `pairs` keeps what it knows of each other
member. `trial` makes one real transfer within this machine.
"""
