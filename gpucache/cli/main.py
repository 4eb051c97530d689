"""`gpucache` finds the command that was named, and imports only that one so as to start quickly.

A command is a module with `configure(parser)` and `run(options) -> int | None`.
"""

import importlib
import sys
from collections.abc import Sequence

from gpucache.cli import arguments
from gpucache.version import VERSION

_COMMANDS = {
    "demo": ("demo.command", "run a model twice, and restore its KV the second time"),
    "status": ("status.command", "show what a server holds, and why requests miss"),
    "doctor": ("doctor.command", "try this machine's GPU, its limits, and the way to a server"),
    "size": ("size.command", "say what a model's KV takes, and from what link speed loading pays"),
    "replay": ("replay.command", "send a trace of requests through a server, checking every byte"),
    "bench": ("bench", "measure this machine's rates beside the hardware's own"),
    "suspend": ("suspend", "have a server give its GPU memory back, keeping the blocks"),
    "resume": ("resume", "have a suspended server put its blocks back on the GPUs"),
    "credentials": (
        "credentials",
        "issue, list, renew and revoke credentials, and rotate their CA",
    ),
    "cluster": ("cluster.command", "make, show and change a fleet of shards"),
    "kubernetes": ("kubernetes", "run the controller, and the steps that start a member's pod"),
    "flush": ("flush", "forget the blocks of a tenant, a namespace or a model"),
    "cold": ("cold", "look after the cold tier: collect orphans, rotate its key"),
    "engine-spike": (
        "engine_spike.command",
        "check an engine's block ABI against what a server holds",
    ),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = arguments.Parser(prog="gpucache", description="Tools for the gpucache KV cache.")
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (module_name, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        if words[:1] == [name]:
            module = importlib.import_module(f"gpucache.cli.{module_name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    options = parser.parse_args(words)
    return arguments.run(f"gpucache {options.command}", lambda: options.run(options))


if __name__ == "__main__":
    raise SystemExit(main())
