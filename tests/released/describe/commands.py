"""Every command's subcommands, flags and positional arguments, as its parser has them."""

import argparse
import contextlib
import functools
import importlib.util
import io
import os
import pkgutil
import runpy
import sys
import tomllib
from unittest import mock

MODULES = [
    "gpucache.testing.simulation",
    "benchmarks.cold_refill",
    "benchmarks.cold_start",
    "benchmarks.cold_trace",
]
SCRIPTS = [
    "scripts/ci/campaign.py",
    "scripts/ci/cpu_simulation_pair.py",
    "scripts/ci/fuzz_parsers.py",
    "scripts/ci/vm_regression.py",
]


class _Parsing(BaseException):
    """Stops a command as it is about to parse its arguments, and carries its parser."""


def _installed(checkout):
    scripts = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["scripts"]
    return {name: pkgutil.resolve_name(target) for name, target in scripts.items()}


def runner(checkout):
    """Returns a function that runs `gpucache` in this process, and returns what it printed."""
    main = _installed(checkout)["gpucache"]

    def run(*words, may_fail=False):
        with (
            mock.patch.object(sys, "argv", ["gpucache", *map(str, words)]),
            contextlib.redirect_stdout(io.StringIO()) as output,
        ):
            assert not main() or may_fail, f"gpucache {words} failed"
        return output.getvalue()

    return run


def describe(checkout):
    for name, main in _installed(checkout).items():
        yield from _command(name, main)
    for module in filter(importlib.util.find_spec, MODULES):
        start = functools.partial(runpy.run_module, module, run_name="__main__")
        yield from _command(f"python -m {module}", start)
    scripts = checkout / "scripts" / "ci"
    with mock.patch.object(sys, "path", [str(scripts), *sys.path]):
        for name in SCRIPTS:
            if (checkout / name).exists():
                start = functools.partial(runpy.run_path, str(checkout / name), run_name="__main__")
                yield from _command(name, start)
    for path in sorted(scripts.glob("*.sh")):
        yield f"scripts/ci/{path.name}", *(["executable"] if os.access(path, os.X_OK) else [])


def _command(name, start, words=()):
    """A command may set a subcommand up only when it is named, so each gets a start of its own."""
    parser = _parser_of(start, words)
    for word in words:
        parser = _subcommands(parser)[word]
    name_so_far = " ".join([name, *words])
    yield (name_so_far,)
    for position, action in enumerate(each for each in parser._actions if not each.option_strings):
        if not isinstance(action, argparse._SubParsersAction):
            yield f"{name_so_far} <{position + 1}>", *_traits(action)
    for action in parser._actions:
        if not isinstance(action, argparse._HelpAction):
            yield from ((f"{name_so_far} {f}", *_traits(action)) for f in action.option_strings)
    for word in _subcommands(parser):
        yield from _command(name, start, (*words, word))


def _parser_of(start, words):
    def stop(parser, *_):
        raise _Parsing(parser)

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", stop),
        mock.patch.object(sys, "argv", ["command", *words]),
        # Some defaults count the machine's cores.
        mock.patch.object(os, "sched_getaffinity", lambda _: {0}),
    ):
        try:
            start()
        except _Parsing as parsing:
            return parsing.args[0]
    raise AssertionError(f"{start} parsed no arguments")


def _subcommands(parser):
    found = (each for each in parser._actions if isinstance(each, argparse._SubParsersAction))
    return next((each.choices for each in found), {})


def _traits(action):
    yield {0: "no value", None: "one value"}.get(action.nargs, f"values {action.nargs}")
    yield from (f"takes {choice}" for choice in action.choices or ())
    if action.required:
        yield "required"
    elif action.nargs != 0 and isinstance(action.default, int | float | str):
        yield f"default {action.default}"
