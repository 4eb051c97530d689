"""The host and GPU memory behind the store, which itself only keeps accounts.

`gpus` opens the GPUs and sizes the tiers. `segment_memory` makes and frees the segments that the
store orders, and copies blocks between tiers. `suspension` moves the GPU segments' contents to host
memory and gives the GPUs back, and later undoes that.

Two files read blocks for a client: `damage` to see whether they fail their checksums, and
`unpacking` for one that cannot unpack.
"""
