"""scripts/run.py in a checkout of its own, whose environment records what it is asked to run."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
RECORDER = """#!/bin/sh
echo "$*" >> "$0.calls"
cat "$0.says" 2> /dev/null
test ! -e "$0.fails"
"""
FETCHES = "".join(f"Collecting p{n} (from x)\n  Downloading p{n}.whl\n" for n in range(1, 31))


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(SCRIPTS, tmp_path / "scripts", ignore=shutil.ignore_patterns("ci"))
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/gpucache-installed").write_text("an older install")
    (tmp_path / ".venv/bin/python").write_text(RECORDER)
    (tmp_path / ".venv/bin/python").chmod(0o755)
    return tmp_path


def calls(checkout, *words, status=0):
    (record := checkout / ".venv/bin/python.calls").write_text("")
    assert subprocess.call([sys.executable, checkout / "scripts/run.py", *words]) == status
    return record.read_text().splitlines()


def test_one_install_serves_later_runs(checkout):
    install, run = calls(checkout, "test", "-k", "word")
    assert ".[dev] --constraint scripts/constraints.txt" in install
    assert run == "-m pytest -k word"
    assert calls(checkout, "demo", "--json") == ["-m gpucache.cli.main demo --json"]


def test_the_demos_install_is_not_enough_for_the_tests(checkout):
    assert ".[demo]" in calls(checkout, "demo")[0]
    assert ".[dev]" in calls(checkout, "test")[0]


@pytest.mark.parametrize("name", ["pyproject.toml", "scripts/constraints.txt"])
def test_a_change_of_requirements_installs_again(checkout, name):
    calls(checkout, "install")
    (checkout / name).write_text("# changed")
    assert len(calls(checkout, "install")) == 1


def test_an_unfinished_install_is_done_over(checkout):
    (fails := checkout / ".venv/bin/python.fails").touch()
    assert len(calls(checkout, "test", status=1)) == 1
    fails.unlink()
    assert "--ignore-installed" in calls(checkout, "test")[0]


def test_an_install_shows_its_progress_and_keeps_pips_output_in_a_file(checkout, capfd):
    output = f"{FETCHES}Installing collected packages: a, b, c\nSuccessfully installed a b c\n"
    (checkout / ".venv/bin/python.says").write_text(output)
    calls(checkout, "install")
    said = capfd.readouterr()
    assert said.out == ""
    assert said.err.splitlines()[1:] == [
        "run.py: fetching package 1: p1",
        "run.py: fetching package 21: p21",
        "run.py: unpacking 3 packages",
    ]
    assert (checkout / ".venv/pip.log").read_text() == output


@pytest.mark.parametrize(
    "reason",
    [
        "WARNING: Retrying after a refused connection\nERROR: No matching distribution\n",
        "ERROR: Cannot install a and b\n" + "    a depends on c\n" * 20,
        "Killed\n",
    ],
    ids=["network", "conflict", "no error line"],
)
def test_a_failed_install_shows_pips_reason_and_not_all_its_output(checkout, capfd, reason):
    (checkout / ".venv/bin/python.says").write_text(FETCHES + reason)
    (checkout / ".venv/bin/python.fails").touch()
    calls(checkout, "install", status=1)
    said = capfd.readouterr().err
    assert f"{reason}run.py: the install failed" in said
    assert "Downloading p2.whl" not in said


def test_an_old_python_is_told_so_in_one_line(checkout):
    old = "import runpy, sys; sys.version_info = (3, 10); runpy.run_path('run.py', {}, '__main__')"
    result = subprocess.run(
        [sys.executable, "-c", old], cwd=checkout / "scripts", capture_output=True, text=True
    )
    [line] = result.stderr.splitlines()
    assert "3.11 or newer, not 3.10" in line
