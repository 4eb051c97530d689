"""The data path over TCP. A lane is one socket that carries blocks as sealed records.

`lanes.py` opens and reuses a client's lanes to one shard, and sizes the parts of a lease.
`parts.py` runs those parts on several threads. `lane_io.py` sends and receives on one lane, and is
the same code in client and server.
"""
