"""One get or put, from its plan to its last lease. The package is private.

A get or a put is a `Call` of `plan.py`, with sources to ask in order. `terms.py` checks what a put
asks for its blocks, and `overflows.py` decides whether it packs them. `executor.py` runs the
sources and joins their parts into one prefix. `leases.py` runs one shard's part, and hands each
lease to a data path once `grants.py` has checked it.
"""
