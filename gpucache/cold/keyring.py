"""The cluster's key file, and every key that is derived from it. Any thread."""

import json
import os
import secrets
import struct
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from gpucache.base import text_files
from gpucache.base.files import write_atomically
from gpucache.errors import ConfigError

ROOT = 0  # This is the number of the root key, which never rotates.
MAX_KEYS = 256
_FILE_FORMAT = 1
_MAX_FILE_BYTES = 64 << 10

_Number = Annotated[int, msgspec.Meta(ge=0, lt=(1 << 32) - 1)]
_Hex = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{64}\Z")]


class _File(msgspec.Struct):
    """The key file's JSON."""

    format: int
    keys: dict[_Number, _Hex]


@dataclass(frozen=True, slots=True)
class Keyring:
    """The cluster's keys by number. It never changes, so any thread may use it.

    The newest key seals packs. The root key seals tombstones and renewals, which every shard must
    be able to read whichever other keys it has, and which hold neither blocks nor their keys. A
    failed write leaves the key file whole, and raises ConfigError.
    """

    keys: dict[int, bytes] = field(repr=False)

    @classmethod
    def create(cls) -> "Keyring":
        return cls({ROOT: secrets.token_bytes(32)}).rotated()

    @classmethod
    def read(cls, path: Path) -> "Keyring":
        try:
            with path.open("rb") as file:
                text = text_files.decode(file.read(_MAX_FILE_BYTES + 1), _MAX_FILE_BYTES)
            stored = msgspec.json.decode(text, type=_File)
        except OSError as error:
            raise ConfigError(f"cannot read the cold key {path}: {error.strerror}") from None
        except (ConfigError, RecursionError, msgspec.DecodeError):
            stored = _File(0, {})
        if stored.format != _FILE_FORMAT or ROOT not in stored.keys or len(stored.keys) < 2:
            raise ConfigError(
                f"{path} is not a cold key file of this release; copy it from another shard, or "
                "delete it and lose what is stored"
            )
        return cls({number: bytes.fromhex(key) for number, key in stored.keys.items()})

    @classmethod
    def read_or_create(cls, path: Path) -> "Keyring":
        """Shards that share the file may start together. All of them get the first key written."""
        if not os.path.lexists(path):
            cls.create()._write(path, overwrite=False)
        return cls.read(path)

    def save(self, path: Path) -> None:
        """Replace the file. It keeps its owner and mode, so root may rotate the server's key."""
        self._write(path.resolve(), overwrite=True)

    @property
    def newest(self) -> int:
        return max(self.keys)

    @property
    def cluster_id(self) -> bytes:
        return self.derive(ROOT, b"cluster")[:8]

    def is_retired(self, number: int) -> bool:
        return number < self.newest and number not in self.keys

    def rotated(self) -> "Keyring":
        if len(self.keys) >= MAX_KEYS:
            raise ConfigError(f"the key file has {MAX_KEYS} keys; retire the old ones first")
        return Keyring({**self.keys, self.newest + 1: secrets.token_bytes(32)})

    def without_old_keys(self) -> "Keyring":
        return Keyring({number: self.keys[number] for number in (ROOT, self.newest)})

    def derive(self, number: int, *purpose: bytes) -> bytes:
        parts = (b"gpucache cold 1", *purpose)
        info = b"".join(struct.pack("<I", len(part)) + part for part in parts)
        return HKDFExpand(SHA256(), 32, info).derive(self.keys[number])

    def to_json(self) -> bytes:
        keys = {number: key.hex() for number, key in self.keys.items()}
        return json.dumps({"format": _FILE_FORMAT, "keys": keys}, indent=2).encode() + b"\n"

    def _write(self, path: Path, *, overwrite: bool) -> None:
        try:
            # The key may be in any folder, and that folder's owner must not be able to read it.
            write_atomically(
                path, self.to_json(), overwrite=overwrite, keep_access=True, inherit_owner=False
            )
        except OSError as error:
            raise ConfigError(f"cannot write the cold key {path}: {error.strerror}") from None


def key_file_of(state_dir: Path) -> Path:
    return state_dir / "private" / "cold.key"
