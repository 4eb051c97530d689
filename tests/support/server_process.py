"""The gpucache-server command in a child process, with identities, a log and an exit code."""

import contextlib
import json
import subprocess
import sys

from gpucache.cli import server
from gpucache.security.state_directory import State
from gpucache.server.timings import DEFAULT_TIMINGS
from tests.support.forked import Forked
from tests.support.servers import status
from tests.support.wire import TIMEOUT_S, Wire

EVERYTHING = ["read", "write", "invalidate", "map", "operate"]


def acl(identity, tenant, permissions=EVERYTHING, namespaces=("*",)):
    fields = {"identity": identity, "tenant": tenant}
    fields |= {"permissions": permissions, "namespaces": namespaces}
    return "[[acl]]\n" + "".join(f"{key} = {json.dumps(each)}\n" for key, each in fields.items())


def _serve(flags, timings, prepare):
    if prepare is not None:
        prepare()
    return server.main(flags, timings)


class ServerProcess(contextlib.ExitStack):
    """`timings` changes its waits, and `prepare` is one of `server_faults`.

    With `timings=None` it is the unchanged command in a new interpreter, as a benchmark needs.
    """

    def __init__(
        self, directory, host_memory="16MiB", *, config="", timings=DEFAULT_TIMINGS, prepare=None
    ):
        super().__init__()
        self.state_dir = directory / "state"
        self.credentials = self.state_dir / "credentials" / "default.pem"
        self.log = directory / "log"
        (directory / "config.toml").write_text(config)
        flags = ["--config", directory / "config.toml", "--state-dir", self.state_dir]
        flags += ["--listen", "127.0.0.1:0", "--host-memory", str(host_memory)]
        with self.log.open("w") as log:
            if timings is None:
                command = [sys.executable, "-m", server.__name__, *flags]
                self.process = subprocess.Popen(
                    command, stdout=subprocess.PIPE, stderr=log, text=True
                )
            else:
                self.process = Forked(_serve, list(map(str, flags)), timings, prepare, stderr=log)
        self.enter_context(self.process)
        self.callback(self.process.kill)
        word, _, self.address = self.process.stdout.readline().strip().partition(" ")
        assert word == "ready", self.log.read_text()

    def credentials_of(self, identity):
        state = State(self.state_dir)
        path = state.credentials_file(identity)
        return path if path.exists() else state.issue(identity)

    def wire(self, identity="default", **options):
        return self.enter_context(Wire(self, self.credentials_of(identity), **options))

    def errors(self, kind):
        return status(self)["errors"].get(kind, 0)

    def exit_code(self):
        return self.process.wait(TIMEOUT_S)

    def kernel_says(self, field):
        """A size in bytes from /proc/PID/status."""
        with open(f"/proc/{self.process.pid}/status") as lines:
            return next(int(each.split()[1]) << 10 for each in lines if each.startswith(field))
