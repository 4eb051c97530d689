"""The options after the `?` of a directory's URL. Any thread."""

import os
import urllib.parse
from collections.abc import Collection

from gpucache.errors import ConfigError


def parse_options(
    query: str, store: str, form: str, *, files: Collection[str], words: Collection[str]
) -> dict[str, str]:
    """Return the options by name. Each of `files` must be readable, and gets its absolute path.

    `form` says how to write a URL of this `store`.
    """
    options = {}
    for name, _, quoted in (each.partition("=") for each in query.split("&") if each):
        value = urllib.parse.unquote(quoted)
        if name in files:
            value = os.path.expanduser(value)
            if not (os.path.isfile(value) and os.access(value, os.R_OK)):
                raise ConfigError(f"cannot read {store}'s {name}, {value!r:.200}; check that path")
            value = os.path.abspath(value)
        elif name not in words:
            raise ConfigError(f"a URL of {store} has no option {name!r:.40}; {form}")
        options[name] = value
    return options
