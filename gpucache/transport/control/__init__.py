"""The control connection, on which a client asks for leases and lookups.

`requests.py` matches replies to requests and does no I/O, so the simulation runs it too.
`connection.py` adds the socket and the thread that reads it. `tls.py` loads credentials and runs
TLS over buffers in memory, for both client and server.
"""
