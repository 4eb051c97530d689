"""Runs vm_regression.py in a checkout of its own, whose tools only say how they were called."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.commands import heed_ctrl_c
from tests.support.servers import eventually

ROOT = Path(__file__).parents[2]
CPU_STEPS = ["format", "lint", "layers", "types", "kernel", "tests", "simulation", "pair"]
# Each tool runs the real Python, fails or hangs if its command line contains a line of the file
# named `real`, `fails` or `hangs`.
TOOL = f"""#!/bin/sh
has() {{ test -e "$1" && echo "$2" | grep -qFf "$1"; }}
has real "$0 $*" && PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 exec {sys.executable} "$@"
test "$1" = -c || echo ran "$0" "$@"
echo "offline=$HF_HUB_OFFLINE address=$GPUCACHE_ADDRESS options=$PYTEST_ADDOPTS" >&2
has fails "$0 $*" && exit 3
has hangs "$0 $*" && echo $$ > pid.part && mv pid.part pid && exec sleep 300
test "$2" = pytest && cp report.xml "${{5#--junitxml=}}"
exit 0
"""
PASSES = "<testcase name='passes'/>"
SKIPS = "<testcase classname='c' name='skips'><skipped message='{}'/></testcase>"


class Checkout:
    def __init__(self, root):
        self.root, self.output = root, root / "evidence/first"
        (root / "scripts/ci").mkdir(parents=True)
        self.script = shutil.copy(ROOT / "scripts/ci/vm_regression.py", root / "scripts/ci")
        (root / ".venv/bin").mkdir(parents=True)
        for name in ("python", "ruff", "mypy", "lint-imports", "pytest"):
            self.write(f".venv/bin/{name}", TOOL).chmod(0o755)
        self.report(PASSES)

    def write(self, name, text):
        (self.root / name).write_text(text)
        return self.root / name

    def report(self, *cases):
        self.write("report.xml", f"<testsuite>{''.join(cases)}</testsuite>")

    def command(self, *words):
        words = words or ("--profile", "cpu", "--offline")
        # Without site-packages, an import from outside the standard library fails.
        return [sys.executable, "-S", self.script, *words, "--output", self.output]

    def run(self, *words):
        return subprocess.run(self.command(*words), capture_output=True, text=True)

    def read(self, name):
        return json.loads((self.output / f"{name}.json").read_text())

    def failures(self):
        steps = self.read("results")["steps"]
        return {step["name"]: step["failure"] for step in steps if step["failure"]}


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "checkout")


def test_each_step_is_recorded_as_it_ran_and_with_no_time(checkout, monkeypatch):
    monkeypatch.setenv("GPUCACHE_ADDRESS", "127.0.0.1:1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k nothing")
    assert checkout.run().returncode == 0
    results = checkout.read("results")
    assert results["passed"]
    assert [step["name"] for step in results["steps"]] == CPU_STEPS
    for step in results["steps"]:
        assert step.keys() == {"name", "command", "log", "exit_status", "failure"}
        assert step["exit_status"] == 0
        log = (checkout.output / step["log"]).read_text()
        assert log == f"ran {' '.join(step['command'])}\noffline=1 address= options=\n"
        assert all((ROOT / word).exists() for word in step["command"] if word.endswith(".py"))


def test_a_step_that_fails_fails_the_run_and_the_others_still_run(checkout):
    checkout.write("fails", "ruff check\ncpu_simulation_pair")
    (checkout.root / ".venv/bin/mypy").chmod(0o644)
    done, results = checkout.run(), checkout.read("results")
    assert (done.returncode, results["passed"]) == (1, False)
    assert [step["exit_status"] for step in results["steps"]] == [0, 3, 0, 127, 0, 0, 0, 3]
    assert "FAILED: lint, types, pair" in done.stdout


def test_a_directory_that_exists_is_refused_and_left_as_it_was(checkout):
    checkout.output.mkdir(parents=True)
    checkout.write("evidence/first/results.json", '"earlier"')
    done = checkout.run()
    assert done.returncode == 2
    assert "name a new directory" in done.stderr
    assert os.listdir(checkout.output) == ["results.json"]
    assert checkout.read("results") == "earlier"


def test_offline_it_installs_nothing_and_says_how_to_get_the_environment(checkout):
    shutil.rmtree(checkout.root / ".venv")
    done = checkout.run()
    assert done.returncode == 2
    assert "scripts/run.py test" in done.stderr
    assert not checkout.output.exists()


def test_with_a_network_it_installs_first(checkout):
    checkout.write("scripts/run.py", "import sys; print(sys.argv[1])")
    assert checkout.run("--profile", "cpu").returncode == 0
    assert checkout.read("results")["steps"][0]["name"] == "install"
    assert (checkout.output / "install.log").read_text() == "install\n"


def test_what_pytest_skips_is_recorded_with_its_reason(checkout):
    checkout.write("real", "-m pytest")
    checkout.write(
        "test_some.py",
        "import pytest\n"
        "def test_passes(): pass\n"
        "def test_skips(): pytest.skip('no etcd here')\n"
        "@pytest.mark.gpu\n"
        "def test_on_a_gpu(): assert False\n",
    )
    assert checkout.run().returncode == 0
    skipped = {each["what"]: each["reason"] for each in checkout.read("results")["skipped"]}
    assert "no etcd here" in skipped["test_some::test_skips"]
    assert {"the tests marked gpu", "tests/engines/{sglang,vllm}/"} < skipped.keys()


@pytest.mark.parametrize(
    ("report", "failure"),
    [(SKIPS.format("why"), "no test ran"), ("", "no test ran"), ("<", "pytest left no report")],
)
def test_a_suite_that_shows_nothing_does_not_pass(checkout, report, failure):
    checkout.report(report)
    assert checkout.run().returncode == 1
    assert checkout.failures() == {"tests": failure}


def test_the_environment_holds_the_revision_the_changes_and_the_versions(checkout):
    checkout.write("real", "importlib.metadata")
    git = ["git", "-C", checkout.root, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "All", "--no-gpg-sign"]):
        subprocess.check_call([*git, *words])
    checkout.run()
    environment = checkout.read("environment")
    head = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert (environment["revision"], environment["dirty"]) == (head, False)
    assert environment["python"] == sys.version.split()[0]
    assert environment["packages"]["pytest"] == pytest.__version__

    shutil.rmtree(checkout.output)
    checkout.write("real", "changed")
    checkout.run()
    environment = checkout.read("environment")
    assert (environment["dirty"], environment["changes"]) == (True, [" M real"])


def test_without_a_repository_the_revision_is_unknown(checkout):
    checkout.run()
    environment = checkout.read("environment")
    assert (environment["revision"], environment["dirty"]) == (None, None)


def test_the_gpu_profile_adds_the_gpu_tests(checkout):
    assert checkout.run("--profile", "gpu", "--offline").returncode == 0
    steps = checkout.read("results")["steps"]
    assert [step["name"] for step in steps] == ["gpu", *CPU_STEPS, "gpu-tests"]
    assert steps[-1]["command"][1:5] == ["-m", "pytest", "-m", "gpu"]


def test_the_gpu_profile_fails_without_a_gpu(checkout, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (checkout.root / "gpucache").symlink_to(ROOT / "gpucache")
    checkout.write("real", "driver.load")
    checkout.report(PASSES, SKIPS.format("no GPU: none"))
    assert checkout.run("--profile", "gpu", "--offline").returncode == 1
    assert checkout.failures()["gpu"] == "exit status 1"
    assert checkout.failures()["gpu-tests"] == "tests were skipped for want of a GPU"
    assert "no GPU" in (checkout.output / "gpu.log").read_text()


def test_a_run_that_is_stopped_ends_its_step_and_leaves_evidence_of_no_pass(checkout):
    checkout.write("hangs", "mypy")
    words = checkout.command()
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, preexec_fn=heed_ctrl_c) as harness:
        try:
            eventually((checkout.root / "pid").exists)
        finally:
            harness.terminate()
    assert harness.returncode == 128 + signal.SIGTERM
    assert not checkout.read("results")["passed"]
    assert checkout.failures() == {"types": "it did not finish"}
    assert not Path("/proc", (checkout.root / "pid").read_text().strip()).exists()
