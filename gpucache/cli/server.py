"""`gpucache-server`: reads the flags and the config, and runs the daemon on the main thread."""

from collections.abc import Sequence

from gpucache.base import argtypes
from gpucache.cli import arguments
from gpucache.server import daemon, logs
from gpucache.server.config_file import ConfigFile
from gpucache.server.timings import DEFAULT_TIMINGS, Timings
from gpucache.version import VERSION


def main(argv: Sequence[str] | None = None, timings: Timings = DEFAULT_TIMINGS) -> int:
    parser = _parser()
    flags = vars(parser.parse_args(argv))

    def serve() -> None:
        config = ConfigFile(**flags)
        chosen = config.load()
        logs.start(chosen.log_format)
        daemon.run(chosen, lambda address: print(f"ready {address}", flush=True), config, timings)

    return arguments.run(parser.prog, serve)


def _parser() -> arguments.Parser:
    parser = arguments.Parser(
        prog="gpucache-server",
        description="Serve KV blocks from host and GPU memory. A flag overrides the config file.",
    )
    add = parser.add_argument
    add("--version", action="version", version=VERSION)
    add("--config", type=argtypes.path, metavar="FILE", help="a TOML file")
    add("--listen", metavar="HOST:PORT", help="default: 127.0.0.1:7380; port 0 picks a free one")
    arguments.add_state_flag(parser)
    add(
        "--host-memory",
        type=argtypes.size,
        metavar="SIZE",
        help="room for blocks, such as 64GiB; default: a quarter of what is free",
    )
    add(
        "--gpu-memory",
        type=argtypes.size,
        metavar="SIZE",
        help="room on each GPU; default: none",
    )
    add(
        "--gpus",
        type=lambda text: tuple(each.strip() for each in text.split(",")),
        metavar="UUID,...",
        help="as nvidia-smi -L lists them; default: the first visible GPU",
    )
    add(
        "--credentials",
        type=argtypes.path,
        metavar="PATH",
        help="its key, certificate and CA; default: from a CA of its own",
    )
    add("--cold", metavar="PLACE", help="s3://BUCKET/PREFIX or a directory, for the cold tier")
    add("--membership", metavar="DIRECTORY", help="its fleet's snapshot: a path or a URL")
    add("--name", metavar="NAME", help="its name in that snapshot")
    add(
        "--rdma",
        action="store_true",
        default=None,
        help="read other members' blocks through NIXL; it is not encrypted",
    )
    add("--metrics", metavar="HOST:PORT", help="serve /metrics, /healthz and /readyz over HTTP")
    add("--log-format", type=logs.LogFormat, choices=list(logs.LogFormat), help="default: text")
    return parser


if __name__ == "__main__":
    raise SystemExit(main())
