"""The server's sockets. Each file turns what arrives on one kind of socket into calls.

`listeners` opens the TCP and unix sockets, and `acceptor` runs a task for each connection. A TCP
connection is either a `control` connection, which carries requests over TLS, or one of the `lanes`,
which carry blocks. A unix connection is the `shared` path, which passes FDs of segments. Lanes and
the shared path prove who they are with a ticket from their control connection. `fairness` orders
the tenants' requests when the trio thread is busy, and `request_memory` bounds their buffers.
`lane_workers` shares the threads that move the lanes' payloads.
"""
