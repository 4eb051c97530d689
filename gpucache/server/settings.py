"""Loads the server's settings: the defaults, then the TOML file, then the flags. Any thread."""

import dataclasses
import functools
import os
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from gpucache.base import text_files
from gpucache.base.sizes import Size, format_size, parse_size
from gpucache.errors import ConfigError
from gpucache.membership.snapshot import check_name
from gpucache.memory.budget import MIN_ROOM_BYTES
from gpucache.security.acl import AclEntry, Name, Permission, TenantLimits
from gpucache.security.authority import check_can_serve
from gpucache.server.logs import LogFormat
from gpucache.transport.addresses import Address, StateDirectory
from gpucache.transport.control.tls import Credentials

DEFAULT_RETENTION_S = 60.0


MAX_FILE_BYTES = 4 << 20
_MAX_SIZE_BYTES = 1 << 50
_URL = re.compile(r"\s*(s3a?:|[a-z][a-z0-9+]+:[/\\])|.*://", re.IGNORECASE)  # or a mistyped one
_keys_of: Callable[[Any], dict[str, Any]] = functools.cache(typing.get_type_hints)


@dataclass(frozen=True, slots=True)
class LeaseSettings:
    seconds: Annotated[float, Meta(ge=0.05, le=3600)] = 30.0
    client_bytes: Size = Size(32 << 30)
    tenant_bytes: Size = Size(256 << 30)


@dataclass(frozen=True, slots=True)
class ColdSettings:
    location: Name | None = None
    endpoint: Name | None = None
    key_file: Path | None = None
    size: Size | None = None
    retention_seconds: Annotated[int, Meta(ge=1, le=10 * 365 * 86400)] = 7 * 86400
    latency_ms: Annotated[int, Meta(ge=0, le=3600_000)] = 0
    timeout_seconds: Annotated[float, Meta(ge=0.05, le=60)] = 20.0
    flush_seconds: Annotated[float, Meta(ge=0, le=3600)] = 20.0
    buffer_memory: Size = Size(384 << 20)
    catalog_memory: Size = Size(256 << 20)


@dataclass(frozen=True, slots=True)
class RdmaSettings:
    enabled: bool = False
    devices: Annotated[tuple[Name, ...], Meta(max_length=64)] = ()


@dataclass(frozen=True, slots=True)
class Settings:
    listen: str = "127.0.0.1:7380"
    state_dir: Path = field(default_factory=lambda: StateDirectory.default().path)
    host_memory: Size | None = None
    gpu_memory: Size = Size(0)
    gpus: tuple[Name, ...] = ()
    credentials: Path | None = None
    revocations: Path | None = None
    audit_log: Path | None = None
    socket: Path | None = None
    socket_group: Name | None = None
    seal_lanes: bool = True
    metrics: str | None = None
    log_format: LogFormat = LogFormat.TEXT
    membership: Name | None = None
    name: str | None = None
    retry_seconds: Annotated[float, Meta(ge=1, le=86400)] = DEFAULT_RETENTION_S
    leases: LeaseSettings = LeaseSettings()
    cold: ColdSettings = ColdSettings()
    rdma: RdmaSettings = RdmaSettings()
    tenants: dict[str, TenantLimits] = field(default_factory=dict)
    acl: tuple[AclEntry, ...] = (AclEntry("default", "default", frozenset(Permission)),)


def load(config: Path | None, *, is_server: bool = True, **flags: Any) -> Settings:
    """Raises ConfigError for settings that cannot work. A flag that is None was not given.

    For a command that starts no server, only the cold tier's must work.
    """
    settings = Settings() if config is None else _read(config)
    given = {name: value for name, value in flags.items() if value is not None}
    if "cold" in given:
        given["cold"] = dataclasses.replace(settings.cold, location=given["cold"])
    if "rdma" in given:
        given["rdma"] = dataclasses.replace(settings.rdma, enabled=given["rdma"])
    settings = dataclasses.replace(settings, **given)
    if is_server:
        _check(settings)
    _check_cold(settings.cold)
    return settings


def _read(path: Path) -> Settings:
    def convert_own_types(kind: type, value: Any) -> Any:
        if kind is Size and type(value) in (int, str):
            if (size := parse_size(str(value))) > _MAX_SIZE_BYTES:
                raise ValueError(f"{value!r:.40} is over {format_size(_MAX_SIZE_BYTES)}")
            return Size(size)
        if kind is Path and isinstance(value, str) and value and "\0" not in value:
            return path.absolute().parent / os.path.expanduser(value)
        example = '"8GiB"' if kind is Size else '"/var/lib/gpucache"'
        raise TypeError(f"{value!r:.40} is not a {kind.__name__.lower()} like {example}")

    def with_place(kind: type, value: Any) -> Any:
        try:
            return convert_own_types(kind, value)
        except ConfigError as error:
            raise ValueError(str(error)) from None  # msgspec adds the key to a ValueError

    try:
        with path.open("rb") as file:
            text = text_files.decode(file.read(MAX_FILE_BYTES + 1), MAX_FILE_BYTES)
        table = text_files.parse_toml(text)
        _refuse_unknown_words(table, Settings, text, ())
        if isinstance(place := table.get("membership"), str) and "://" not in place:
            table["membership"] = str(with_place(Path, place))
        if isinstance(table.get("rdma"), bool):
            table["rdma"] = {"enabled": table["rdma"]}
        if isinstance(cold := table.get("cold"), str):
            cold = table["cold"] = {"location": cold}
        place = cold.get("location") if isinstance(cold, dict) else None
        if isinstance(place, str) and not _URL.match(place):
            table["cold"]["location"] = str(with_place(Path, place))
        return msgspec.convert(table, Settings, dec_hook=with_place)
    except OSError as error:
        raise ConfigError(f"cannot read the config {path}: {error.strerror}") from None
    except (ConfigError, ValueError, TypeError, msgspec.ValidationError) as error:
        raise ConfigError(f"{path}: {str(error).replace('`$.', '`')}") from None


def _refuse_unknown_words(value: Any, kind: Any, text: str, path: text_files.KeyPath) -> None:
    """msgspec would ignore an unknown key, and would not say how to mend the other mistakes."""
    if kind in (Permission, LogFormat) and value not in list(kind):
        what = "permission" if kind is Permission else "log format"
        raise ValueError(f"{value!r:.40} is not a {what}; use {', '.join(kind)}")
    if isinstance(value, dict) and kind == tuple[AclEntry, ...]:
        raise ValueError("the ACL is a list; begin each entry with [[acl]]")
    if isinstance(value, dict) and dataclasses.is_dataclass(kind):
        known = _keys_of(kind)
        for key, inner in value.items():
            if key not in known:
                cure = "move it above the first [table]" if key in _keys_of(Settings) else ""
                raise text_files.unknown_key(text, (*path, key), known, cure)
            _refuse_unknown_words(inner, known[key], text, (*path, key))
    elif isinstance(value, dict | list) and typing.get_origin(kind) in (dict, tuple, frozenset):
        is_table = typing.get_origin(kind) is dict
        for step, inner in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_unknown_words(inner, typing.get_args(kind)[is_table], text, (*path, step))


def _check(settings: Settings) -> None:
    Address.parse(settings.listen)
    if settings.metrics is not None:
        Address.parse(settings.metrics)
    if settings.host_memory is not None and settings.host_memory < MIN_ROOM_BYTES:
        raise ConfigError(
            f"host memory must be at least {format_size(MIN_ROOM_BYTES)}, not "
            f"{format_size(settings.host_memory)}; give a unit, as in 8GiB"
        )
    if not settings.leases.client_bytes or not settings.leases.tenant_bytes:
        raise ConfigError("leases.client_bytes and leases.tenant_bytes must be above 0")
    if settings.credentials is not None:
        check_can_serve(Credentials.at(settings.credentials))
    if settings.socket_group is not None:
        _check_name(settings.socket_group)
    if (settings.membership is None) != (settings.name is None):
        raise ConfigError("a shard of a fleet needs both --membership and --name; give the other")
    if settings.name is not None:
        check_name(settings.name)
    _check_acl(settings)


def _check_cold(cold: ColdSettings) -> None:
    location = cold.location
    if location is None:
        return
    is_s3 = location.startswith("s3://")
    if not is_s3 and (not location or _URL.match(location)):
        raise ConfigError(f"--cold takes s3://BUCKET/PREFIX or a directory, not {location!r:.80}")
    if cold.endpoint is not None and not is_s3:
        raise ConfigError("cold.endpoint is for S3; take it out, or give s3://BUCKET/PREFIX")
    for name in ("size", "buffer_memory", "catalog_memory"):
        if (size := getattr(cold, name)) is not None and size < 1 << 20:
            raise ConfigError(f"cold.{name} must be at least 1 MiB; give a unit, as in 8GiB")


def _check_name(name: str) -> None:
    if not name.isprintable() or name != name.strip():
        raise ConfigError(f"the name {name!a:.80} has an invisible character; take it out")


def _check_acl(settings: Settings) -> None:
    seen = set()
    for entry in settings.acl:
        for name in (entry.identity, entry.tenant, *entry.namespaces):
            _check_name(name)
        for name in (entry.identity, *entry.namespaces - {"*"}):
            if name.endswith("*"):
                raise ConfigError(
                    f"the ACL has no patterns, so {name!r:.80} would not match; write each name "
                    "out, or give '*' alone as the namespace"
                )
        if entry.identity in seen:
            raise ConfigError(f"the ACL names the identity {entry.identity!r} twice")
        seen.add(entry.identity)
        whole = {Permission.READ, Permission.WRITE} <= entry.permissions and "*" in entry.namespaces
        if Permission.MAP in entry.permissions and not whole:
            raise ConfigError(
                f"{entry.identity!r} has 'map', which exposes all its tenant's blocks; add "
                "'read', 'write' and the namespace '*', or take 'map' away"
            )
    for tenant, rates in settings.tenants.items():
        if all(entry.tenant != tenant for entry in settings.acl):
            known = ", ".join(sorted({repr(entry.tenant) for entry in settings.acl})) or "none"
            raise ConfigError(
                f"[tenants] names {tenant!r:.80}, but no ACL entry has that tenant; "
                f"the ACL has {known:.200}"
            )
        for key in ("memory", "leased_memory", "quarantined_memory"):
            if (size := getattr(rates, key)) is not None and size < MIN_ROOM_BYTES:
                raise ConfigError(
                    f"{key} of {tenant!r} must be at least {format_size(MIN_ROOM_BYTES)}; "
                    "give a unit, as in 8GiB, or leave it out"
                )
        for key in ("guaranteed_memory", "kept_memory"):
            if rates.memory is not None and (getattr(rates, key) or 0) > rates.memory:
                raise ConfigError(f"{key} of {tenant!r} is over its memory; lower it")
        if rates.bytes_per_second == 0:
            raise ConfigError(f"bytes_per_second of {tenant!r} must be above 0, or left out")
