"""How one client talks to one server. The package is private, and the server uses parts of it too.

A client asks for a lease on the control connection, moves the lease's bytes by a data path, and
then ends the lease. Which server to ask, and what to do when it fails, is left to `routing`.

- `wire/` defines what is sent, and does no I/O.
- `control/` is the TLS connection that carries requests and replies.
- `data_path.py` has the interfaces of a lease's two ends. There are three paths: `tcp/` sends
  blocks over lanes, `shared/` copies them through the server's memory, mapped into this process,
  and with `rdma/` a member reads them from another's memory.
- `host_memory.py` is the caller's end for host buffers, and `parts.py` spreads a copy over threads.
- `checks.py` collects the checksums of a lease's blocks, or the verdicts on them.
- `network.py` opens connections and data paths. The simulation replaces it.
- `session.py` holds one connection together with its data paths, and picks the path for a lease.
- `addresses.py` says where a server is, and `stats.py` counts traffic and faults.
"""
