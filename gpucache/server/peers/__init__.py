"""What a member of a fleet does with the other members. A block stays where it was stored.

`member` is the entry, which the dispatcher calls. It does no I/O, and neither do its parts:

- `locations` is the table of which members hold the blocks of the slots that this one keeps, and
  `listener` fills it from their announcements.
- `announcer` decides what to tell each of the others, from an `outbox` for each.
- `fetches` keeps track of the blocks that are being copied here, and of the Gets that wait for
  them. `bars` names those that must not be, since they are being invalidated. `prefetches` orders
  those that lookups have found.

`links` makes the blocking calls, as a client of the fleet, and cuts a fetch into `pieces`. The
simulation runs all of those. `service` gives them the server's sockets and threads, and `rdma` its
two NIXL processes, each of which a `nixl_keeper` restarts.
"""
