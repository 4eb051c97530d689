"""`gpucache doctor` runs every check, even after a failure, and exits with 1 if any failed."""

import argparse
import functools
import json
from collections.abc import Callable

from rich.console import Console

from gpucache.base import argtypes
from gpucache.cli import arguments, operating, screen
from gpucache.cli.doctor import gpu, machine, rdma
from gpucache.cli.doctor.outcome import Failed, NotRun
from gpucache.cli.doctor.service import Service
from gpucache.errors import Error

_STYLES = {"passed": "green", "failed": "red", "not run": "yellow"}


def configure(parser: argparse.ArgumentParser) -> None:
    arguments.add_server_flags(parser)
    parser.add_argument("--gpu", action="store_true", help="fail if there is no GPU")
    parser.add_argument("--rdma", action="store_true", help="fail if RDMA is not there")
    parser.add_argument(
        "--host-memory",
        type=argtypes.size,
        metavar="SIZE",
        help="check that a server of this size fits; default: the server's default",
    )
    arguments.add_json_flag(parser)


def run(options: argparse.Namespace) -> int:
    service = Service(options)
    checks: dict[str, Callable[[], str]] = {
        "driver": functools.partial(gpu.driver, options.gpu),
        "pinning": gpu.pinning,
        "sharing": gpu.sharing,
        "pcie": gpu.pcie,
        "rdma": functools.partial(rdma.transfer, options.rdma, options.host_memory or 0),
        "memory": functools.partial(machine.memory, options.host_memory),
        "files": machine.files,
        "certificates": service.certificates,
        "server": service.server,
        "lanes": service.lanes,
        "shared_path": service.shared_path,
        "cold_tier": service.cold_tier,
    }
    console, results = Console(), {}
    for name, check in checks.items():
        outcome, detail = _try(check)
        results[name] = {"outcome": outcome, "detail": detail}
        if not options.json:
            line = screen.text(f"{outcome:<8}", _STYLES[outcome])
            console.print(line, screen.text(f"{name:<13}{detail}"), soft_wrap=True)
    if options.json:
        print(json.dumps(results))
    return int(any(each["outcome"] == "failed" for each in results.values()))


def _try(check: Callable[[], str]) -> tuple[str, str]:
    try:
        with operating.quiet():
            return "passed", check()
    except NotRun as missing:
        return "not run", str(missing)
    except (Failed, Error) as why:
        return "failed", str(why)
