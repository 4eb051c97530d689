import os
import subprocess
import sys

import pytest

from gpucache.base import linux

WITHOUT_WHAT_CONDA_LACKS = """
import fcntl, mmap, os, signal

lacking = ("F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_", "MADV_HUGE", "MFD_", "O_PATH", "memfd", "pidfd")
for module in fcntl, mmap, os, signal:
    for name in [name for name in vars(module) if name.startswith(lacking)]:
        delattr(module, name)
"""
ROUND_TRIP = """
import os, sys
import gpucache.vmm
from gpucache.testing import EmbeddedServer

assert not hasattr(os, "memfd_create")
contract = gpucache.EngineBlockContract(
    model="m", revision="r", dtype="float16", layers=1, kv_heads=1, head_dim=8, block_tokens=4
)
keys, blocks = contract.keys(range(4)), [os.urandom(contract.block_bytes)]
with EmbeddedServer(state_dir=sys.argv[1]) as server:
    with server.connect(data_path="shared", timeout=60) as client:
        cache = client.cache(contract)
        print(cache.put(keys, blocks), cache.get(keys) == blocks)
"""


def test_both_ends_share_memory_on_a_python_that_was_built_against_old_headers(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_WHAT_CONDA_LACKS)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    too_long_for_a_socket = tmp_path / ("state" * 25)
    command = [sys.executable, "-c", ROUND_TRIP, too_long_for_a_socket]
    assert subprocess.check_output(command, env=environment, text=True) == "1 True\n"


@pytest.mark.parametrize("make", [lambda: linux.memfd("test"), lambda: linux.pidfd(os.getpid())])
def test_an_fd_is_not_inherited(make):
    fd = make()
    assert not os.get_inheritable(fd)
    os.close(fd)


def test_a_failed_call_raises_its_own_error():
    with pytest.raises(ProcessLookupError):
        linux.pidfd(2**31 - 1)
