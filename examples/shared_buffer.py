"""Two ranks map each other's GPU buffer, go through a CUDA checkpoint, and carry on.

It needs a GPU and torch: python3 examples/shared_buffer.py
"""

import multiprocessing
from multiprocessing.connection import Connection

import torch

from gpucache import vmm


def run(rank: int, peer: Connection) -> None:
    def exchange(mine: bytes = b"") -> bytes:
        """An engine would use its own all-gather and barrier."""
        peer.send_bytes(mine)
        return peer.recv_bytes()

    with vmm.allocate(64 << 20) as own:
        torch.as_tensor(own, device="cuda").fill_(rank + 1)
        torch.cuda.synchronize()
        with vmm.redeem(exchange(own.ticket())) as theirs:
            view = torch.as_tensor(theirs, device="cuda")
            before = view.clone()

            vmm.suspend(checkpoint=True)  # this process now has nothing on the GPU
            exchange()
            vmm.resume()

            assert torch.equal(view, before)  # the old tensor, at its old address
            print(f"rank {rank} reads {view[0]} from rank {1 - rank}, as before the checkpoint")
            exchange()


if __name__ == "__main__":
    spawn = multiprocessing.get_context("spawn")
    ranks = [spawn.Process(target=run, args=each) for each in enumerate(spawn.Pipe())]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    raise SystemExit(any(process.exitcode for process in ranks))
