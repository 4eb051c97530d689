"""The keys of the server's config file: their defaults, and the TOML types that are accepted."""

import tomllib
from pathlib import Path

import msgspec.inspect

# No public name lists the keys or their defaults.
from gpucache.server.settings import Settings

SAMPLES = Path(__file__).with_name("configs")


def describe(run, scratch):
    yield from _declared("", msgspec.inspect.type_info(Settings))
    run("credentials", "init", "--state-dir", scratch / "ca")
    run("credentials", "issue-shard", "a", "--state-dir", scratch / "ca")
    for sample in sorted(SAMPLES.iterdir()):
        (config := scratch / sample.name).write_text(sample.read_text())
        # This command checks a config as the server does, and opens nothing that it names.
        run("cold", "make-key", "--config", config, "--key-file", config.with_suffix(".key"))
        yield from _accepted("", tomllib.loads(sample.read_text()))


def _declared(name, kind):
    for field in getattr(kind, "fields", ()):
        key = f"{name}.{field.name}".lstrip(".")
        default = field.default
        if field.required:
            yield key, "required"
        elif isinstance(default, int | float | str):
            yield key, f"default {default}"
        elif default is None:
            yield key, "default unset"
        yield from _declared(key, field.type)
    if hasattr(kind, "value_type"):
        yield from _declared(f"{name}.NAME", kind.value_type)
    if hasattr(kind, "item_type"):
        yield from _declared(name, kind.item_type)
    if isinstance(kind, msgspec.inspect.EnumType):
        yield name, *(f"takes {member.value}" for member in kind.cls)


def _accepted(name, value):
    if name:
        yield name, f"accepts {type(value).__name__}"
    for table in value if isinstance(value, list) else [value]:
        for key, inner in table.items() if isinstance(table, dict) else ():
            yield from _accepted(f"{name}.{key}".lstrip("."), inner)
