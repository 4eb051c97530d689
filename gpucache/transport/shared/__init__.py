"""The data path on one machine: the client maps the server's segments and copies blocks itself.

`packets.py` carries messages and FDs over the server's unix socket, for both ends. `attachment.py`
is the client's end, which asks for segments, maps them, and unmaps them when the server retires
them.
"""
