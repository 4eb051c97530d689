"""Starts a member of a fleet that runs on this machine alone. Any thread."""

import json
from collections.abc import Mapping
from pathlib import Path

from gpucache.base.files import write_atomically
from gpucache.security.state_directory import State
from gpucache.testing.embedded import EmbeddedServer


def start_member(
    state: State, name: str, snapshot: Path, room_bytes: int, *, rdma: bool = False
) -> EmbeddedServer:
    """`state` has the fleet's CA, and gets the member's credentials, config and own state."""
    home = state.path / "shards" / name
    credentials = state.shard_credentials_file(name)
    credentials.unlink(missing_ok=True)  # An earlier CA may have signed the old file.
    state.issue_shard(name)
    settings = {
        "name": name,
        "membership": snapshot,
        "credentials": credentials,
        "revocations": state.revocations_file,
    }
    config = _as_config(settings) + "rdma = true\n" * rdma
    server = EmbeddedServer(room_bytes, config=config, state_dir=home)
    server.credentials = state.credentials_file()
    # With this file, gpucache-server can replace a shard that was stopped.
    again = _as_config({"listen": server.address, "state_dir": home, "host_memory": room_bytes})
    write_atomically(home / "config.toml", (config + again).encode(), 0o644)
    return server


def _as_config(settings: Mapping[str, object]) -> str:
    quoted = {key: json.dumps(str(value), ensure_ascii=False) for key, value in settings.items()}
    return "".join(f"{key} = {text}\n" for key, text in quoted.items())
