"""The manual's pages, and a reader who types what they say.

Every `sh`, `console`, `toml` and `python` snippet is run, and `json` and `yaml` are parsed. Any
other text goes in a `text` fence. A command that the suite cannot run needs a line in NOT_RUN.

A place in the manual is a page, as in "docs/client.md", or one of its sections, named as a link
would name it: "docs/client.md#connecting".
"""

import contextlib
import io
import json
import os
import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from gpucache.cli import arguments, main, server
from gpucache.membership.snapshot_text import proposal_from_text
from gpucache.server import settings
from tests.support.forked import Forked

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(str(each.relative_to(ROOT)) for each in (ROOT / "docs").rglob("*.md")),
]
PROGRAMS = {"gpucache": main.main, "gpucache-server": server.main}

# A pattern that is searched for in a command, and why such a command is not run. It is still
# checked: a gpucache command must parse, and a file or a module of ours that it names must exist.
NOT_RUN = {
    r"\bpip install|scripts/run\.py": "installs packages; .ci/run does",
    r"^(useradd|install|systemctl) ": "needs root and systemd",
    r"^(docker|helm|kubectl) ": "needs a cluster; the release checks follow that page",
    r"^(scp|ssh) ": "needs other machines",
    r"^vllm |sglang\.launch_server|_tests\.sh": "needs a real engine",
    r"soft_roce\.sh": "starts a virtual machine; the release checks run it",
    r"--gpu|^gpucache (suspend|resume)": "needs a GPU",
    r"s3://|etcd://": "names a store that is the reader's own",
    r"^gpucache demo": "downloads a model; .ci/run runs it",
    r"^gpucache bench|benchmarks[/.]": "measures for minutes, on a quiet machine",
    r"scripts/ci/(campaign|fuzz_parsers|vm_regression)": "takes minutes; its own tests run it",
}
_FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
_SMALL = ["--host-memory", "64MiB"]


@dataclass(frozen=True, slots=True)
class Snippet:
    language: str
    text: str
    line: int


def text_of(place):
    text, start, end = _locate(place)
    return text[start:end]


def prose_of(place):
    return _FENCE.sub("", text_of(place))


def _locate(place):
    """Returns the page's text, and where the place starts and ends in it."""
    page, _, anchor = str(place).partition("#")
    text = (ROOT / page).read_text()
    if not anchor:
        return text, 0, len(text)
    # A comment in a snippet looks like a heading, so the snippets are blanked.
    prose = _FENCE.sub(lambda fence: " " * len(fence[0]), text)
    for heading in re.finditer(r"^(#+) (.*)", prose, re.MULTILINE):
        if re.sub(r"[^\w -]", "", heading[2].lower()).replace(" ", "-") == anchor:
            following = re.compile(rf"^#{{1,{len(heading[1])}}} |\Z", re.MULTILINE)
            return text, heading.start(), following.search(prose, heading.end()).start()
    raise LookupError(f"{page} has no section #{anchor}")


def snippets(place, language=None):
    text, start, end = _locate(place)
    return [
        Snippet(found[2], textwrap.dedent(found[3]), text.count("\n", 0, found.start()) + 1)
        for found in _FENCE.finditer(text, start, end)
        if language in (None, found[2])
    ]


def commands(script):
    """Yields each command's words. A command may go on after a backslash or inside quotes."""
    pending = ""
    for line in script.replace("\\\n", "").splitlines(keepends=True):
        pending += line
        with contextlib.suppress(ValueError):
            words, pending = shlex.split(pending, comments=True), ""
            yield from [words] if words else []
    assert not pending, "a quote is left open"


def call(words):
    """Runs one of our programs in this process. Returns its status and all that it printed."""
    with (
        contextlib.redirect_stdout(said := io.StringIO()),
        contextlib.redirect_stderr(said),
    ):
        try:
            status = PROGRAMS[words[0]](words[1:])
        except SystemExit as end:
            status = end.code
    return status, said.getvalue()


def _run_in(directory, words):
    os.chdir(directory)
    return PROGRAMS[words[0]](list(words[1:]))


def check_without_running(words):
    if words[0] in PROGRAMS:
        with mock.patch.object(arguments, "run", return_value=0):
            status, said = call(words)
        assert status == 0, said
    for word in words:
        if re.match(r"(\.ci|\.github|benchmarks|deploy|examples|scripts|tests)/", word):
            assert (ROOT / word).exists(), f"there is no {word}"
        elif re.fullmatch(r"(benchmarks|gpucache)(\.\w+)+", word):
            path = ROOT / word.replace(".", "/")
            assert path.is_dir() or path.with_suffix(".py").exists(), f"there is no {word}"
        elif word.startswith("{"):
            json.loads(word)


class Reader(contextlib.ExitStack):
    """Works in the current directory. Its servers are small, on free loopback ports."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.places = {}  # replacements for the page's paths and addresses
        self.said = {}  # each command's output
        self.names = {}  # the globals of the Python snippets
        self.trial_fleet = None  # the process of `cluster up`, and its snapshot
        self._monkeypatch = monkeypatch
        self._local_server = None

    def follow(self, place, but=()):
        for snippet in snippets(place):
            try:
                if snippet not in but:
                    self.take(snippet)
            except BaseException as error:
                error.add_note(f"in the snippet at line {snippet.line} of {place}")
                raise

    def take(self, snippet):
        text = self._here(snippet.text)
        match snippet.language:
            case "sh":
                for words in commands(snippet.text):
                    self._type(words)
            case "console":
                for exchange in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]:
                    command, _, shown = exchange.partition("\n")
                    assert call(shlex.split(command))[1] == shown
            case "toml":
                self._save(text)
            case "python":
                exec(text, self.names)
            case "json":
                for each in text.splitlines() if "}\n{" in text else [text]:
                    json.loads(each)
            case "yaml":
                pytest.importorskip("yaml").safe_load(text)
            case "text" if named := re.match(r"# (\S+\.txt)\n", text):
                Path(named[1]).write_text(text)
            case other:
                assert other in ("", "text", "mermaid"), f"nothing runs {other}; mark it as text"

    def run(self, command, status=0):
        found, said = call(shlex.split(command))
        assert found == status, f"{command}: {said}"
        self.said[command] = said
        return said

    def serve(self, *flags):
        """Starts a shard beside the others, or a single server in place of the previous one."""
        flags = [*flags, "--listen", "127.0.0.1:0", *_SMALL]
        if "--name" in flags:
            name = flags[flags.index("--name") + 1]
            _, address = self._start("gpucache-server", *flags, "--state-dir", name)
            self.places[f"cache-{name}:7380"] = address
            return
        if self._local_server:
            self._local_server.terminate()
            self._local_server.wait()
        self._local_server, _ = self._start("gpucache-server", *flags)

    def _here(self, text):
        for written, here in self.places.items():
            text = text.replace(written, here)
        return text

    def _type(self, words):
        check_without_running(words)
        if any(re.search(pattern, shlex.join(words)) for pattern in NOT_RUN):
            return
        command = shlex.join(words := list(map(self._here, words)))
        match words:
            case ["export", *variables]:
                for each in variables:
                    self._monkeypatch.setenv(*each.split("=", 1))
            case ["gpucache-server", *flags]:
                self.serve(*flags)
            case ["gpucache", "cluster", "up", *_]:
                self.trial_fleet = self._start(*words, *_SMALL)
            case ["gpucache", *_]:
                self.run(command)
            case _:
                raise AssertionError(f"cannot run {command!r}; give it a line in NOT_RUN")

    def _start(self, *words):
        """Returns the process, and the rest of its ready line."""
        directory = Path.cwd()
        with contextlib.chdir(ROOT):  # The first fork must find the modules that it preloads.
            process = self.enter_context(Forked(_run_in, directory, words))
        self.callback(process.terminate)
        word, _, where = process.stdout.readline().strip().partition(" ")
        assert word == "ready", words
        return process, where

    def _save(self, text):
        """Writes a TOML snippet under the name in its first comment, and checks that it loads."""
        named = re.match(r"# (\S+\.toml)\n", text)
        (path := Path(named[1] if named else "config.toml")).write_text(text)
        if "[[shard]]" in text:
            proposal_from_text(text.encode(), path.name)
        else:
            settings.load(path, name="a" if "membership" in text else None)
