"""Writes a release's sample of a state directory and of a fleet's snapshot.

    PYTHONPATH=CHECKOUT python tests/released/write_state.py tests/released/RELEASE

`state/` is the directory of shard `a`, which holds the CA and has seen two epochs. `rotating/` is
that of another CA, between `gpucache credentials rotate` and its `--finish`.
"""

import contextlib
import datetime
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import gpucache
from gpucache.cli.main import main
from gpucache.testing import EmbeddedServer

try:
    from gpucache.security import authority
except ImportError:  # a5c6612 has the module in another package.
    from gpucache.server import authority

YEAR = datetime.timedelta(days=365)


def credentials(*words, state_dir="state"):
    assert main(["credentials", *words, "--state-dir", state_dir]) == 0


# The certificates must be valid on whatever day the tests run.
@mock.patch.multiple(authority, _LIFETIME=100 * YEAR, _CLOCK_SKEW=10 * YEAR)
def write():
    credentials("init", state_dir="rotating")
    credentials("rotate", state_dir="rotating")
    credentials("init")
    for identity in ("engine", "lost", "banned"):
        credentials("issue", identity)
    credentials("issue-shard", "b")
    shutil.copy("state/credentials/engine.pem", "engine-before-renewal.pem")
    shutil.copy("state/credentials/lost.pem", "lost.pem")
    credentials("renew", "engine")
    credentials("revoke", "lost")
    credentials("revoke", "--identity", "banned")
    fleet, pem = Path("fleet.toml").absolute(), Path("state/shards/b.pem").absolute()
    config = f'membership = "{fleet}"\n'
    with (
        EmbeddedServer("16MiB", state_dir="state", config=f'{config}name = "a"') as a,
        EmbeddedServer("16MiB", config=f'{config}name = "b"\ncredentials = "{pem}"') as b,
    ):
        members = [gpucache.Member("a", a.address), gpucache.Member("b", b.address, 3)]
        plane = gpucache.ControlPlane(fleet, a.credentials)
        for count in (1, 2):
            assert not plane.apply_membership(members[:count]).untold
        remembered = Path("state/last-snapshot.toml")
        while not remembered.exists() or remembered.read_text() != fleet.read_text():
            time.sleep(0.05)


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    for name in [name for name in os.environ if name.startswith("GPUCACHE_")]:
        del os.environ[name]
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write()
        left_out = shutil.ignore_patterns(".*", "socket")
        shutil.copytree(".", target, ignore=left_out, dirs_exist_ok=True)
