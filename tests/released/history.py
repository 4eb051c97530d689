"""Takes a release's package from git's history."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def extract(commit, folder):
    """A source archive or a shallow clone lacks the commit. CI must have it."""
    why = "git is not installed"
    if shutil.which("git"):
        command = ["git", "-C", HERE.parents[1], "archive", commit, "gpucache"]
        archive = subprocess.run(command, capture_output=True)
        if not archive.returncode:
            subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
            return
        why = archive.stderr.decode().strip()
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    give_up(f"the released code is taken from git's history, which must reach {commit}: {why}")
