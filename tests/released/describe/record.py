"""The text of an interface record, and the comparison of two records.

A record maps each section to names, and each name to its traits. In the text, an indented name
continues the name above it, and names that have the same traits share a line:

    [json]
    status: object
      .blocks, .leases: integer
    [commands]
    gpucache status
      --json: no value
"""

import re
from collections import defaultdict

WIDTH = 100
INDENT = "  "


def to_text(record):
    lines = []
    for section, names in record.items():
        members = defaultdict(list)
        for name in names:
            members[_owner(name, names)].append(name)
        lines += [f"[{section}]", *_lines("", names, members, "")]
    return "\n".join(lines)


def _owner(name, names):
    """The longest other name that this one continues, or the empty name."""
    prefixes = (name[: each.start()] for each in re.finditer(r"[. ]", name))
    return max(filter(names.__contains__, prefixes), key=len, default="")


def _lines(owner, names, members, indent):
    alike = defaultdict(list)
    for name in members[owner]:
        traits = f": {'; '.join(names[name])}" if names[name] else ""
        alike[traits, name if name in members else None].append(name[len(owner) :].lstrip())
    for (traits, parent), words in alike.items():
        line = indent + words[0]
        for word in words[1:]:
            if len(f"{line}, {word}{traits}") > WIDTH:
                yield line + traits
                line = indent + word
            else:
                line += f", {word}"
        yield line + traits
        if parent:
            yield from _lines(parent, names, members, indent + INDENT)


def from_text(text):
    record, owners = {}, [""]
    for line in text.splitlines():
        if line.startswith("["):
            names = record[line.strip("[]")] = {}
            continue
        depth = (len(line) - len(line.lstrip())) // len(INDENT)
        words, _, traits = line.strip().partition(": ")
        for word in words.split(", "):
            name = f"{owners[depth]}{'' if word.startswith('.') else ' '}{word}".lstrip()
            names[name] = traits.split("; ") if traits else []
        owners[depth + 1 :] = [name]
    return record


def broken_promises(released, today):
    """Yields a line for each thing that a user of the release would miss in today's section.

    The trait `required` is a demand on the user and not a promise, so it may go but must not come.
    """
    for name, traits in released.items():
        if name in today:
            if lost := [each for each in traits if each not in [*today[name], "required"]]:
                yield f"{name} has lost '{'; '.join(lost)}', and has '{'; '.join(today[name])}'"
        elif (owner := _owner(name, released)) in today or not owner:
            yield f"{name} is gone"
    for name, traits in today.items():
        is_new_demand = "required" in traits and "required" not in released.get(name, ())
        if is_new_demand and ((owner := _owner(name, today)) in released or not owner):
            yield f"{name} has become required"
