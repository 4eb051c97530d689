"""Finds an engine's pages in its tensors, and copies blocks to and from them.

At `register`, `tensors` reads each tensor's address, shape and strides. From those, `layout` works
out where each byte of a block belongs, and `abi` describes any disagreement with the contract.

PagedKV then copies through the `Pages` protocol of `interface`, which has two implementations.
`cpu` copies with NumPy. `gpu` orders transfers with the engine's streams, and `gpu_plan` describes
the layout to the kernels in `gpucache.cuda`. The copying is left to `gpu_copier`, whose streams and
staging all of a client's pages on that GPU share. Each of its rounds has a table from `gpu_rounds`.
Blocks that travel by lane pass through the pinned buffers of `bounce`.
"""
