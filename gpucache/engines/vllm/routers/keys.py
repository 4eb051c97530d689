"""An engine's keys, for a program that has its tokens. Any thread may call. It needs no vLLM."""

import dataclasses
import hashlib
import json
import operator
import os
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from gpucache import ConfigError, EngineBlockContract, InvalidArgument
from gpucache.base.files import write_atomically

HASH_ALGORITHM = "sha256"  # vLLM's default, which hashes a pickle
_FORMAT, _PICKLE_PROTOCOL = 1, 5


@dataclass(frozen=True, slots=True)
class EngineKeys:
    """All that decides the keys of one vLLM engine's text prompts.

    `contracts` are those of its ranks, for one cache group. A block hits only if all have it.
    """

    contracts: Sequence[EngineBlockContract]
    _weights: bytes
    _first_parent: bytes  # what vLLM takes for the hash before a prompt's first block
    _hash_tokens: int

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        """Reads the file that the connector's option `keys_file` names."""
        try:
            fields = json.loads(Path(path).read_bytes())
            if fields["format"] != _FORMAT:
                raise ValueError("it is of another release of gpucache")
            contracts = [EngineBlockContract(**each) for each in fields["contracts"]]
            hash_tokens = operator.index(fields["hash_tokens"])
            if hash_tokens < 1 or contracts[0].block_tokens % hash_tokens:
                raise ValueError("hash_tokens does not divide a block")
            names = map(bytes.fromhex, (fields["weights"], fields["first_parent"]))
            return cls(contracts, next(names), next(names), hash_tokens)
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as why:
            raise ConfigError(
                f"cannot read {path} as an engine's keys_file: {why!r:.200}"
            ) from None

    def keys(self, token_ids: Iterable[int], cache_salt: str | None = None) -> list[bytes]:
        """A key for each whole block of a prompt that has no adapter and no media."""
        if not isinstance(cache_salt, str | None):
            raise InvalidArgument(f"cache_salt must be text, not {type(cache_salt).__name__}")
        try:
            tokens = tuple(map(operator.index, token_ids))
        except TypeError:
            raise InvalidArgument("token_ids must be a flat sequence of integers") from None
        contract, parent, hashes = self.contracts[0], self._first_parent, []
        extra = (("cache_salt", cache_salt),) if cache_salt else None
        for end in range(self._hash_tokens, len(tokens) + 1, self._hash_tokens):
            hashed = parent, tokens[end - self._hash_tokens : end], extra
            parent, extra = hashlib.sha256(pickle.dumps(hashed, _PICKLE_PROTOCOL)).digest(), None
            if not end % contract.block_tokens:
                hashes.append(self._weights + parent)
        return contract.keys_from_hashes(hashes)


def write_keys(path: Path, keys: EngineKeys) -> None:
    names = [each.name for each in dataclasses.fields(EngineBlockContract) if each.init]
    fields = {
        "format": _FORMAT,
        "contracts": [{name: getattr(each, name) for name in names} for each in keys.contracts],
        "weights": keys._weights.hex(),
        "first_parent": keys._first_parent.hex(),
        "hash_tokens": keys._hash_tokens,
    }
    write_atomically(path, json.dumps(fields).encode(), 0o644)
