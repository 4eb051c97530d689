"""Measures every row of docs/performance.md, and writes JSON.

    python benchmarks/measure.py OUT.json [--only GROUP ...] [--kv FILE] [--tiny]

Each group of rows runs in a process of its own. A row that fails or overruns is recorded under
"failures", and the others go on. Rows that OUT.json has already are kept unless measured again.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import platform
import re
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from groups import Scale

from gpucache.cuda.device import open_device
from gpucache.errors import Unavailable
from gpucache.version import VERSION

FORMAT = 1
GROUPS = ["control", "index", "tcp", "clients", "pages", "forms", "ranks", "engine"]
GROUPS += ["mooncake", "pegaflow"]
NEED_A_GPU = {"pages", "forms", "ranks", "engine", "pegaflow"}
# These groups run the package of the same name. Its servers may listen on every address, so each
# group gets a network namespace with nothing but loopback.
LOOPBACK_ONLY = {"mooncake", "pegaflow"}
UNSHARE = ["unshare", "--net", *(["--map-root-user"] if os.getuid() else [])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS, metavar="GROUP")
    parser.add_argument("--tiny", action="store_true", help="only see that every row runs")
    parser.add_argument("--kv", type=Path, help="from packing.py --save; default: random values")
    parser.add_argument("--row-seconds", type=float, default=120, help="default: %(default)s")
    parser.add_argument("--in-group", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_group:
        return measure_group(options.only[0], Scale(options.tiny, options.kv), options.out)
    # SIGTERM unwinds the stack as Ctrl-C does, so that the running group is killed too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    machine = describe_machine()
    results = {"format": FORMAT, "machine": machine, "tiny": options.tiny}
    earlier = json.loads(options.out.read_text()) if options.out.exists() else results
    if any(earlier.get(name) != value for name, value in results.items()):
        sys.exit(f"{options.out} is from another machine, version or scale; name a new file")
    rows, failures = (
        results.setdefault(name, earlier.get(name, {})) for name in ("rows", "failures")
    )
    for group in options.only:
        if group in NEED_A_GPU and not machine["gpu"]:
            print(f"{group}: skipped, since there is no GPU")
            continue
        if group in LOOPBACK_ONLY and not importlib.util.find_spec(group):
            print(f"{group}: skipped, since it is not installed")
            continue
        failures.pop(group, None)
        began = time.monotonic()
        for report in run_group(group, options):
            if "failure" in report:
                failures.setdefault(group, []).append(report["failure"])
            else:
                rows[report["work"]] = {"unit": report["unit"], "figures": report["figures"]}
            print(f"{group} {time.monotonic() - began:.0f} s: {in_brief(report)}", flush=True)
            options.out.write_text(as_json(results))
    sys.exit(any(group in failures for group in options.only))


def run_group(group: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    ours, theirs = os.pipe()  # Rows cannot go on stdout, because other caches print there.
    command = [
        *(UNSHARE if group in LOOPBACK_ONLY else []),
        sys.executable,
        __file__,
        f"/dev/fd/{theirs}",
    ]
    command += ["--in-group", "--only", group, *(["--tiny"] if options.tiny else [])]
    command += ["--kv", options.kv] if options.kv else []
    with subprocess.Popen(command, pass_fds=[theirs], process_group=0) as child, open(ours) as pipe:
        os.close(theirs)

        def end_group() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)

        try:
            while True:
                limit = threading.Timer(options.row_seconds, end_group)
                limit.start()
                if not (line := pipe.readline()):
                    break
                limit.cancel()
                yield json.loads(line)
            if child.wait():
                yield {"failure": f"the group overran or died, with status {child.returncode}"}
        finally:
            limit.cancel()
            end_group()


def measure_group(group: str, scale: Scale, pipe: Path) -> None:
    os.set_inheritable(descriptor := int(pipe.name), False)
    with open(descriptor, "w", buffering=1) as out:

        @contextlib.contextmanager
        def reporting_failure() -> Iterator[None]:
            try:
                yield
            except Exception as error:  # noqa: BLE001 - The other rows go on after any failure.
                traceback.print_exc()
                print(json.dumps({"failure": f"{type(error).__name__}: {error}"}), file=out)

        with reporting_failure():
            for job in importlib.import_module(f"groups.{group}").jobs(scale):
                with reporting_failure():
                    for row in job():
                        print(json.dumps(row.summary()), file=out)


def describe_machine() -> dict[str, Any]:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "gpu": gpu_name(),
        "python": platform.python_version(),
        "gpucache": VERSION,
    }


def gpu_name() -> str | None:
    try:
        return open_device(0).name
    except Unavailable:
        return None


def in_brief(report: dict[str, Any]) -> str:
    if "failure" in report:
        return f"FAILED: {report['failure']}"
    figures = (f"{name} {each['median']:g}" for name, each in report["figures"].items())
    return f"{report['work']}: {', '.join(figures)} {report['unit']}"


def as_json(results: dict[str, Any]) -> str:
    """Formats the results with one line for each figure, so that a diff of them is short."""
    text = json.dumps(results, indent=1, ensure_ascii=False)
    return (
        re.sub(r'\{\s*("median"[^}]*?)\s*\}', lambda m: f"{{{' '.join(m[1].split())}}}", text)
        + "\n"
    )


if __name__ == "__main__":
    main()
