"""Prints the interface record of a checkout: `python tests/released/describe CHECKOUT`.

Each describer yields entries `(name, *traits)`. The program runs in a process of its own because it
replaces the engines' modules and changes the environment.
"""

import os
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import record


def sections(checkout, scratch):
    sys.path.insert(1, str(checkout))
    for name in list(os.environ):
        if name.startswith(("GPUCACHE_", "XDG_STATE_HOME", "NOTIFY_SOCKET")):
            del os.environ[name]
    os.environ |= {"PYTHONPATH": str(checkout), "GPUCACHE_STATE_DIR": str(scratch / "unused")}
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The record is the same with a GPU and without one.
    os.chdir(scratch)

    # These import gpucache, which must be the checkout's.
    import commands
    import config
    import engines
    import python_names
    import servers

    import gpucache

    assert Path(gpucache.__file__).is_relative_to(checkout), gpucache.__file__
    engines.replace_engines()
    run = commands.runner(checkout)
    yield "python", python_names.describe()
    yield "engine options", engines.describe()
    yield "commands", commands.describe(checkout)
    yield "config", config.describe(run, scratch)
    yield from servers.describe(run, scratch)


def merged(entries):
    traits_by_name = defaultdict(dict)
    for name, *traits in entries:
        traits_by_name[name] |= dict.fromkeys(traits)
    return traits_by_name


with tempfile.TemporaryDirectory() as folder:
    described = sections(Path(sys.argv[1]).resolve(), Path(folder))
    print(record.to_text({section: merged(entries) for section, entries in described}))
