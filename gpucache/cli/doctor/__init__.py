"""`gpucache doctor`, which tries the things that gpucache depends on.

`command` runs the checks in order and prints a line for each. `gpu` checks the driver and the GPUs,
`rdma` NIXL and its device, `machine` the limits of this process, and `service` the credentials and
the servers. A check that passes returns what it found. One that does not raises an exception from
`outcome`.
"""
