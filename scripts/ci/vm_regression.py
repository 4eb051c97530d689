"""Runs every check of this checkout, and keeps the evidence in a new directory.

It uses the environment that `python3 scripts/run.py test` makes. It starts no engine, downloads no
model, and measures nothing.
"""

# This file imports only the standard library, because the machine's own Python runs it.
from __future__ import annotations

import argparse
import contextlib
import json
import os
import platform
import shlex
import shutil
import signal
import subprocess
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
BIN = ROOT / ".venv" / "bin"
PYTHON = str(BIN / "python")
TOOLS = ("python", "ruff", "mypy", "lint-imports", "pytest")
SERVICES = ("etcd", "minio")
STEP_LIMIT_S = 3600
GRACE_S = 10
NOT_STARTED = 127  # A shell gives this status to a command that it cannot find.
NOTE = "A check of correctness. Times in the logs are the checks' own, not gpucache's speed."
NEVER_RUN = {
    "tests/engines/{sglang,vllm}/": "they need vLLM or SGLang; see the other scripts in scripts/ci",
    "benchmarks/": "they measure speed, and need a quiet machine",
}
FIND_GPU = "from gpucache.cuda import driver; driver.load(); print('there is a GPU')"
LIST_VERSIONS = (
    "import importlib.metadata as m, json, platform;"
    "packages = {each.name: each.version for each in m.distributions()};"
    "print(json.dumps({'python': platform.python_version(), 'packages': packages}, sort_keys=True))"
)


@dataclass
class Step:
    """A command to run. If the command is pytest, `report` is where it writes its JUnit file."""

    name: str
    command: list[str]
    report: Path | None = None


@dataclass
class Result:
    """How a step ended. `exit_status` is None while the step runs, and if it was stopped."""

    name: str
    command: list[str]
    log: str
    exit_status: int | None = None
    failure: str | None = "it did not finish"


@dataclass
class Results:
    """The content of results.json. It says that the run has not passed until every step has."""

    profile: str
    offline: bool
    format: int = 1
    note: str = NOTE
    passed: bool = False
    steps: list[Result] = field(default_factory=list)
    skipped: list[dict[str, str]] = field(default_factory=list)

    def skip(self, what: str, reason: str) -> None:
        self.skipped.append({"what": what, "reason": reason})


def steps_of(profile: str, output: Path) -> list[Step]:
    def pytest(name: str, marks: str) -> Step:
        report = output / f"{name}.xml"
        return Step(name, [PYTHON, "-m", "pytest", "-m", marks, f"--junitxml={report}"], report)

    steps = [
        Step("format", [str(BIN / "ruff"), "format", "--check"]),
        Step("lint", [str(BIN / "ruff"), "check"]),
        Step("layers", [str(BIN / "lint-imports")]),
        Step("types", [str(BIN / "mypy")]),
        Step("kernel", [PYTHON, "scripts/build_ptx.py", "--check"]),
        pytest("tests", "not gpu and not release"),
        Step("simulation", [PYTHON, "-m", "gpucache.testing.simulation"]),
        Step("pair", [PYTHON, "scripts/ci/cpu_simulation_pair.py"]),
    ]
    if profile == "gpu":
        return [Step("gpu", [PYTHON, "-c", FIND_GPU]), *steps, pytest("gpu-tests", "gpu")]
    return steps


def variables() -> dict[str, str]:
    """Returns the caller's environment, less what would choose the tests or name a real server."""
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PYTEST_", "GPUCACHE_"))}
    return {
        **kept,
        "PATH": os.pathsep.join([str(BIN), *os.get_exec_path()]),
        # An environment that was copied with the checkout would import the original's package.
        "PYTHONPATH": str(ROOT),
        "HF_HUB_OFFLINE": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


def output_of(*command: str) -> str | None:
    """Returns the command's output, or None if it cannot be run or fails."""
    try:
        done = subprocess.run(
            command, cwd=ROOT, capture_output=True, text=True, errors="replace", timeout=120
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return None if done.returncode else done.stdout.rstrip()


def describe_checkout() -> dict[str, object]:
    """Gives no revision for an unpacked archive, even one inside some other repository."""
    revision = output_of("git", "rev-parse", "HEAD") if (ROOT / ".git").exists() else None
    changes = output_of("git", "status", "--porcelain") if revision else None
    return {
        "revision": revision,
        "dirty": None if changes is None else bool(changes),
        "changes": (changes or "").splitlines(),
    }


def describe_machine() -> dict[str, object]:
    gpus = output_of("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    return {
        "platform": platform.platform(),
        "gpus": (gpus or "").splitlines(),
        "services": {name: shutil.which(name) for name in SERVICES},
        **json.loads(output_of(PYTHON, "-c", LIST_VERSIONS) or '{"python": null, "packages": {}}'),
    }


def write_json(path: Path, content: object) -> None:
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(content, indent=2) + "\n")
    draft.replace(path)


def execute(command: list[str], log_path: Path) -> int:
    """Returns the command's exit status, after ending every process that the command started."""
    with log_path.open("w") as log:
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=variables(),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            print(error, file=log)
            return NOT_STARTED
    try:
        return process.wait(STEP_LIMIT_S)
    finally:
        for ending in (signal.SIGINT, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, ending)
                process.wait(GRACE_S)


def judge_tests(report: Path, results: Results) -> str | None:
    """Records the skipped tests. Returns why the step fails even if pytest exits with 0."""
    try:
        cases = list(ElementTree.parse(report).iter("testcase"))
    except (OSError, ElementTree.ParseError):
        return "pytest left no report"
    reasons = []
    for case in cases:
        for skip in case.iter("skipped"):
            reasons.append(skip.text or skip.get("message", ""))
            results.skip(f"{case.get('classname')}::{case.get('name')}", reasons[-1])
    if results.profile == "gpu" and any("no GPU:" in reason for reason in reasons):
        return "tests were skipped for want of a GPU"
    return "no test ran" if len(reasons) == len(cases) else None


def run_step(step: Step, results: Results, output: Path) -> None:
    result = Result(step.name, step.command, f"{step.name}.log")
    results.steps.append(result)
    write_json(output / "results.json", asdict(results))
    print(f"{step.name}: {shlex.join(step.command)}", flush=True)
    try:
        result.exit_status = status = execute(step.command, output / result.log)
    except subprocess.TimeoutExpired:
        result.failure = f"it was stopped after {STEP_LIMIT_S} s"
    else:
        objection = judge_tests(step.report, results) if step.report else None
        result.failure = f"exit status {status}" if status else objection
    if result.failure:
        print(f"{step.name} FAILED: {result.failure}; see {output / result.log}", flush=True)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--profile", choices=("cpu", "gpu"), default="cpu", help="gpu adds the GPU tests"
    )
    parser.add_argument(
        "--offline", action="store_true", help="use no network: take the environment as it is"
    )
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="must not exist")
    options = parser.parse_args()
    if os.path.lexists(options.output):
        parser.error(f"{options.output} exists, and may hold evidence; name a new directory")
    if options.offline and (missing := [name for name in TOOLS if not (BIN / name).exists()]):
        parser.error(
            f"{BIN} lacks {', '.join(missing)}; run `python3 scripts/run.py test` once with a "
            "network, or leave --offline out"
        )
    return options


def main() -> int:
    options = parse()
    # The checkout is described first, since a new output directory inside it would make it dirty.
    output, checkout = options.output.resolve(), describe_checkout()
    output.mkdir(parents=True)
    results = Results(options.profile, options.offline)
    for what, reason in NEVER_RUN.items():
        results.skip(what, reason)
    if options.profile == "cpu":
        results.skip("the tests marked gpu", "they belong to --profile gpu")
    if not options.offline:
        run_step(Step("install", [sys.executable, "scripts/run.py", "install"]), results, output)
    write_json(output / "environment.json", {"format": 1, **checkout, **describe_machine()})
    for step in steps_of(options.profile, output):
        run_step(step, results, output)
    failed = [result.name for result in results.steps if result.failure]
    results.passed = not failed
    write_json(output / "results.json", asdict(results))
    verdict = f"FAILED: {', '.join(failed)}" if failed else "passed"
    print(f"{verdict}; {len(results.skipped)} skipped; see {output / 'results.json'}")
    return 1 if failed else 0


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except OSError as error:
        sys.exit(f"vm_regression.py: {error}")
