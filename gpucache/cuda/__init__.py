"""The CUDA driver and our kernel. The package is private, and no other imports the bindings.

`driver` loads the bindings at their first use, so that importing gpucache needs no GPU. `device`
wraps one GPU's streams, events, copies and launches. All GPU memory comes from the process's one
`Tracker` in `allocations`, which can free it and later restore it at the same addresses.
`checkpoint` has the driver take the rest of the process off the GPUs.

`copy_tiles.cu` is the kernel that copies between blocks and pages. Its PTX is shipped, so that
users need no compiler; `scripts/build_ptx.py` builds it.
"""
