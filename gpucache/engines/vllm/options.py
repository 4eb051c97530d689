"""Reads the user's options. The scheduler's thread and each worker's thread run it."""

import inspect
from collections.abc import Mapping
from typing import Any

from gpucache import Client, ConfigError, Error, InvalidArgument, connect
from gpucache.base.attributes import MAX_TTL_S

_SWITCHES = ("allow_keep", "always_load", "packed", "trust_media_uuids")
_OWN_OPTIONS = ("revision", "namespace", "keys_file", "max_ttl_s", *_SWITCHES)


def check_options(options: Mapping[str, Any]) -> None:
    """`options` is `kv_connector_extra_config`."""
    known = [*_OWN_OPTIONS, *inspect.signature(connect).parameters]
    if unknown := [name for name in options if name not in known]:
        raise ConfigError(
            f"kv_connector_extra_config has no option {unknown[0]!r:.60}; "
            f"it takes {', '.join(known)}"
        )
    for name in _SWITCHES:
        if not isinstance(value := options.get(name, False), bool):
            raise ConfigError(f"{name} must be true or false, not {value!r:.60}")
    ttl_s = options.get("max_ttl_s", MAX_TTL_S)
    if type(ttl_s) not in (int, float) or not 0 < ttl_s <= MAX_TTL_S:
        raise ConfigError(f"max_ttl_s must be above 0 and at most {MAX_TTL_S}, not {ttl_s!r:.60}")


def connect_with(options: Mapping[str, Any]) -> Client:
    """All options but the connector's own go to `connect`. A server that is down raises nothing."""
    return connect(**{name: value for name, value in options.items() if name not in _OWN_OPTIONS})


def count_error(client: Client, error: Error) -> None:
    """Counts an error in the client's statistics, because a running engine must not see it."""
    client.count_fault("invalid" if isinstance(error, InvalidArgument) else "denied", str(error))
