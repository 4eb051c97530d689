"""scripts/run.py in a checkout of its own, whose environment records what it is asked to run."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
RECORDER = '#!/bin/sh\necho "$*" >> "$0.calls"\ntest ! -e "$0.fails"\n'


@pytest.fixture
def checkout(tmp_path):
    shutil.copytree(SCRIPTS, tmp_path / "scripts")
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


def test_an_old_python_is_told_so_in_one_line(checkout):
    old = "import runpy, sys; sys.version_info = (3, 10); runpy.run_path('run.py', {}, '__main__')"
    result = subprocess.run(
        [sys.executable, "-c", old], cwd=checkout / "scripts", capture_output=True, text=True
    )
    [line] = result.stderr.splitlines()
    assert "3.11 or newer, not 3.10" in line
