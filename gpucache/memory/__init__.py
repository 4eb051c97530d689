"""Host and GPU memory as the kernel and the driver give it. The package is private.

`mappings` makes and maps the memory of a segment, for the server and for its clients. `exports`
keeps the FDs by which GPU memory reaches other processes. `carriers` holds that memory's bytes on
the host while it is suspended. `spans` describes bytes that lie in pieces, and copies them.
`checksums` computes blocks' checksums.

`headroom` reads how much memory the machine and its cgroups have left. From that, `budget` sets the
server's limits at its start, and then counts what the server takes.
"""
