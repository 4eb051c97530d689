"""Runs gpucache from a checkout, in an environment of its own (.venv) that it makes and reuses.

python3 scripts/run.py demo [arguments of gpucache demo]
python3 scripts/run.py test [arguments of pytest]      with none, on several cores
python3 scripts/run.py install      the tests' and linters' environment alone
"""

# This script uses only the standard library and old syntax, so that an old Python can parse it and
# report that it is too old.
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
PIP_LOG = VENV / "pip.log"
UNDER_WAY = "under way"
FETCHING = ("Collecting ", "Processing ")  # pip starts on each package with one of these words.
LEAST_PYTHON = (3, 11)
IN_PARALLEL = ["--numprocesses=auto", "--dist=worksteal"]
EXTRAS = {"demo": "demo", "test": "dev", "install": "dev"}


def stamp_for(extra: str) -> str:
    """A text that changes whenever another install is needed, also when the checkout moves."""
    inputs = [os.fsencode(ROOT), (ROOT / "pyproject.toml").read_bytes(), CONSTRAINTS.read_bytes()]
    return extra + " " + hashlib.sha256(b"\0".join(inputs)).hexdigest()


def report_progress(line: str, packages: int) -> None:
    """A terminal gets one line that changes. A log gets a line for every twentieth package."""
    if line.startswith("Installing collected packages:"):
        text, is_milestone = f"unpacking {line.count(',') + 1} packages", True
    elif line.startswith(FETCHING):
        text = f"fetching package {packages}: {Path(line.split()[1]).name:.40}"
        is_milestone = packages % 20 == 1
    else:
        return
    if sys.stderr.isatty():
        print(f"\r\033[Krun.py: {text}", end="", file=sys.stderr, flush=True)
    elif is_milestone:
        print(f"run.py: {text}", file=sys.stderr, flush=True)


def reason_in(lines: "list[str]") -> str:
    """pip's first error and all that follows. The lines just before it can name a network fault."""
    errors = (at for at, line in enumerate(lines) if line.lstrip().lower().startswith("error"))
    return "".join(lines[max(0, next(errors, len(lines)) - 5) :])


def run_pip(arguments: "list[str]") -> None:
    lines, packages = [], 0
    with subprocess.Popen(
        [str(PYTHON), "-u", "-m", "pip", *arguments],
        cwd=str(ROOT),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as pip:
        for line in pip.stdout or ():
            lines.append(line)
            packages += line.startswith(FETCHING)
            report_progress(line, packages)
    PIP_LOG.write_text("".join(lines))
    if sys.stderr.isatty():
        print(file=sys.stderr)
    if pip.returncode:
        sys.exit(
            f"{reason_in(lines)}run.py: the install failed, for the reason above; run this again "
            f"once it is fixed. All of pip's output is in {PIP_LOG}"
        )


def install(extra: str) -> None:
    found = STAMP.read_text() if STAMP.exists() and PYTHON.exists() else ""
    if found in (stamp_for(extra), stamp_for("dev")):  # The dev extra includes all others.
        return
    print(f"run.py: installing gpucache[{extra}] into {VENV}", file=sys.stderr, flush=True)
    if not found and subprocess.call([sys.executable, "-m", "venv", str(VENV)]):
        sys.exit(f"run.py: cannot make {VENV}; install Python's venv module, or delete that folder")
    # Python compiles a module when it is first imported, and most of torch's never are.
    pip = ["install", "--no-compile", "--editable", f".[{extra}]"]
    pip += ["--constraint", str(CONSTRAINTS.relative_to(ROOT))]
    if found == UNDER_WAY:  # pip would trust a package that it had half written.
        pip.append("--ignore-installed")
    STAMP.write_text(UNDER_WAY)
    run_pip(pip)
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
    with CONSTRAINTS.open() as lock:  # Two runs at once install one after the other.
        fcntl.flock(lock, fcntl.LOCK_EX)
        install(EXTRAS[command])
    os.environ["PATH"] = os.pathsep.join([str(PYTHON.parent), *os.get_exec_path()])
    # The install compiles nothing, so each process would otherwise compile its imports again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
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
