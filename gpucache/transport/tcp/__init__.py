"""The data path over TCP. A lane is one socket that carries blocks as sealed records.

`lanes.py` opens and reuses a client's lanes to one shard, and moves a lease over them in parts.
`pace.py` measures the link, and sizes those parts and the leases. The rest is the same code in
client and server: `payload.py` turns a part into records and back, in the steps of `steps.py`, and
`lane_io.py` makes the socket calls.
"""
