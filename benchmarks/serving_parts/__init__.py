"""The parts of serving.py.

What is measured is in two tables: `caches.CACHES` and `rows.ROWS`. A new cache or row is one more
entry there, and appears in the flags, the results and the report by itself.

The `coordinator` runs in the main process, which never imports vLLM. It starts one `child` process
for each cache. The first child describes the `model`; from that and the `machine`, `sizes` derives
every size, and which engines fit side by side. Each child then starts gpucache's `server` or the
`lmcache_server`, if it needs one, and its `engine`, runs the `check` of answers after a load, and
waits for its turn to measure the rows, whose answers `figures` sums up. A server by TCP lies behind
a `link`, which the `shaper` can hold to a rate. `gil` samples the engine's process. `worker` runs
inside vLLM's worker process, and `process` is the coordinator's hold on a child.

The coordinator gathers what the children report into `results`, which `tables` shows as Markdown.
"""
