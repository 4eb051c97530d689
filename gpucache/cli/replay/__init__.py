"""`gpucache replay`, which shows what a trace of requests would get from the cache.

`command` reads the trace and sends it through a server. With `--sweep` it calls `sweep` instead,
which computes the hit rate at each capacity without a server.
"""
