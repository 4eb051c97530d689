"""The measurements that the `bench`, `replay` and `demo` commands share with benchmarks/.

`workload` describes the blocks of a transfer, and `rows` times contenders in turns. With those,
`buffers` measures host buffers beside the plain sockets of `sockets`, and `pages` measures GPU
pages beside plain copies. `fetch` measures RDMA between two members beside NIXL alone. All check
the bytes that they moved before they give a rate.

`trace` reads a file of requests, and `replay` sends them through a cache. `hit_curve` predicts
their hits at every size.

`models` loads a model and makes its prompt. It alone imports torch, so `model_plan` holds what a
process without torch must know about that model.

The server is always a process of its own. This package is not part of the public interface.
"""
