"""Runs gpucache from a checkout, in an environment of its own (.venv) that it makes and reuses.

python3 scripts/run.py demo [arguments of gpucache demo]
python3 scripts/run.py test [arguments of pytest]      with none, on several cores
python3 scripts/run.py install      the tests' and linters' environment alone
"""

# Only the standard library, and only syntax that an old Python can parse: it must get to say why.
import fcntl
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CONSTRAINTS = ROOT / "scripts" / "constraints.txt"
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
STAMP = VENV / "gpucache-installed"
UNDER_WAY = "under way"
LEAST_PYTHON = (3, 11)
IN_PARALLEL = ["--numprocesses=auto", "--dist=worksteal"]
EXTRAS = {"demo": "demo", "test": "dev", "install": "dev"}


def stamp_for(extra: str) -> str:
    """Changes with anything that calls for another install, a moved checkout included."""
    inputs = [os.fsencode(ROOT), (ROOT / "pyproject.toml").read_bytes(), CONSTRAINTS.read_bytes()]
    return extra + " " + hashlib.sha256(b"\0".join(inputs)).hexdigest()


def install(extra: str) -> None:
    found = STAMP.read_text() if STAMP.exists() and PYTHON.exists() else ""
    if found in (stamp_for(extra), stamp_for("dev")):  # dev holds every other extra
        return
    print(f"run.py: installing gpucache[{extra}] into {VENV}", file=sys.stderr, flush=True)
    if not found and subprocess.call([sys.executable, "-m", "venv", str(VENV)]):
        sys.exit(f"run.py: cannot make {VENV}; install Python's venv module, or delete that folder")
    pip = [str(PYTHON), "-m", "pip", "install", "--editable", f".[{extra}]"]
    pip += ["--constraint", str(CONSTRAINTS.relative_to(ROOT))]
    if found == UNDER_WAY:  # pip would trust a package that it had half written
        pip.append("--ignore-installed")
    STAMP.write_text(UNDER_WAY)
    if subprocess.call(pip, cwd=str(ROOT), stdout=sys.stderr):
        sys.exit(
            "run.py: the install failed, for the reason above; run this again once it is fixed"
        )
    STAMP.write_text(stamp_for(extra))


def main(command: str = "", *words: str) -> None:
    if sys.version_info[:2] < LEAST_PYTHON:
        found = ".".join(map(str, sys.version_info[:2]))
        sys.exit(f"run.py: gpucache needs Python 3.11 or newer, not {found}; run this with one")
    if command in ("-h", "--help"):
        print(__doc__)
        return
    if command not in EXTRAS:
        sys.exit(f"run.py: give demo, test or install, not {command!r} (see run.py --help)")
    with CONSTRAINTS.open() as lock:  # two runs at once install one after the other
        fcntl.flock(lock, fcntl.LOCK_EX)
        install(EXTRAS[command])
    os.environ["PATH"] = os.pathsep.join([str(PYTHON.parent), *os.get_exec_path()])
    if command == "demo":
        os.execv(PYTHON, [str(PYTHON), "-m", "gpucache.cli.main", "demo", *words])
    if command == "test":
        os.chdir(ROOT)
        os.execv(PYTHON, [str(PYTHON), "-m", "pytest", *(words or IN_PARALLEL)])


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        sys.exit(f"run.py: {error}")
