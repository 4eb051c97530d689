"""The CUDA driver and our kernels. The package is private, and no other imports the bindings.

`driver` loads the bindings at their first use, so that importing gpucache needs no GPU. `device`
wraps one GPU's streams, events, copies and launches. All GPU memory comes from the process's one
`Tracker` in `allocations`, which can free it and later restore it at the same addresses.
`checkpoint` has the driver take the rest of the process off the GPUs.

`copy_frames.cu` has the kernels that copy between blocks and pages, and pack and check blocks on
the way. Their PTX is shipped, so that users need no compiler; `scripts/build_ptx.py` builds it.
`crc_factors` computes the constants for their checksums.
"""
