"""Writes a machine's config: the bundle's own settings, and then the operator's text as it is."""

import json
from pathlib import Path
from typing import Any

from gpucache.base import text_files
from gpucache.errors import ConfigError
from gpucache.membership.snapshot import Member
from gpucache.server import settings
from gpucache.transport.addresses import Address

ENGINE = "engine"
_PER_MACHINE = ("name", "listen", "membership", "credentials", "state_dir")
_DEFAULTS = {
    "socket": '"/run/gpucache/shared.sock"',
    "socket_group": '"gpucache"',
    "metrics": '"127.0.0.1:7381"',
    "log_format": '"json"',
    "acl": """[
  {identity = "default", tenant = "operators", permissions = ["operate"]},
  {identity = "engine", tenant = "default", permissions = ["read", "write", "invalidate", "map"]},
]""",
}


def common_settings(path: Path | None, host_memory: int | None) -> str:
    """Return what all machines share, which is the file at `path` and defaults for the rest."""
    text, given = ("", {}) if path is None else _read(path)
    defaults = {key: value for key, value in _DEFAULTS.items() if key not in given}
    if host_memory is not None:
        if "host_memory" in given:
            raise ConfigError(f"{path} has host_memory too; give only one of them")
        settings.load(None, host_memory=host_memory)
        defaults = {"host_memory": str(host_memory)} | defaults
    return "".join(f"{key} = {value}\n" for key, value in defaults.items()) + text


def config_of(member: Member, membership: str, common: str) -> str:
    address = Address.parse(member.address)
    listen = Address("::" if ":" in address.host else "0.0.0.0", address.port)
    own = {
        "name": member.name,
        "listen": str(listen),
        "membership": membership,
        "credentials": "shard.pem",
    }
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in own.items())
    return "".join(lines) + common


def _read(path: Path) -> tuple[str, dict[str, Any]]:
    try:
        with path.open("rb") as file:
            data = file.read(settings.MAX_FILE_BYTES + 1)
        text = text_files.decode(data, settings.MAX_FILE_BYTES)
        given = text_files.parse_toml(text)
    except OSError as error:
        raise ConfigError(f"cannot read the config {path}: {error.strerror}") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    if taken := [key for key in _PER_MACHINE if key in given]:
        raise ConfigError(f"{path} has {taken[0]}, which each bundle sets itself; take it out")
    if "tenants" in given and "acl" not in given:
        raise ConfigError(f"{path} has tenants, so it needs the ACL that names them; add one")
    identities = {each.identity for each in settings.load(path).acl}
    if "acl" in given and not {"default", ENGINE} <= identities:
        raise ConfigError(f"the ACL in {path} needs entries for 'default' and {ENGINE!r}; add them")
    return text, given
