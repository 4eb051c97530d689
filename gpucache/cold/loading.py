"""Compares a listing with the catalog, and turns manifests into its records. Any thread."""

import functools
from collections.abc import Collection

from gpucache.base import packing
from gpucache.cold import format as fmt
from gpucache.cold.catalog import Pack
from gpucache.cold.faults import ColdFault, Trouble
from gpucache.cold.format import Fingerprinter, Fingerprints, Manifest
from gpucache.cold.keyring import Keyring
from gpucache.cold.stores.interface import Listing
from gpucache.contract import EngineBlockContract, decode, select_keys
from gpucache.errors import InvalidArgument
from gpucache.membership.ownership_table import SlotMask, slots_of


def compare(listing: Listing, known: Collection[str]) -> tuple[list[str], list[str]]:
    """The names that are new, newest first, and the known names that have gone."""
    objects = listing.objects
    new = [name for name in objects if name not in known and fmt.NAME.fullmatch(name)]
    new.sort(key=lambda name: -int(objects[name].written_at))
    return new, [name for name in known if name not in objects]


class ForeignPack(ColdFault):
    """A sound pack that this shard does not serve. `pack` is its record."""

    def __init__(self, pack: Pack) -> None:
        detail = f"pack {pack.name} is of an unknown tenant or contract"
        super().__init__(Trouble.OTHER_IDENTITY, detail)
        self.pack = pack


class PackReader:
    """Makes the catalog's record of a pack from its manifest. Worker threads call `read` at once.

    The server sets `tenants` to those that it serves. A pack of another tenant, or of a contract
    or form that this release cannot decode, raises `ForeignPack`.
    """

    def __init__(self, keyring: Keyring) -> None:
        """Only the root key of `keyring` is used, so a rotation needs no new reader."""
        self.scopes = functools.lru_cache(1024)(functools.partial(fmt.scopes, keyring))
        self.tenants: frozenset[str] = frozenset()

    def read(
        self,
        keyring: Keyring,
        name: str,
        data: bytes,
        written_at: float,
        kept: SlotMask | None = None,
    ) -> tuple[Pack, Fingerprints]:
        """Returns the record, and the fingerprints of its blocks, or of those in `kept` slots."""
        header, manifest = fmt.unseal(keyring, name, data, Manifest)
        tenant, contract = manifest.tenant, _decoded(manifest.contract)
        scopes = self.scopes(tenant, contract)
        label_scope = fmt.label_scope(keyring, tenant, manifest.label)
        pack = Pack.of(header, manifest, data, scopes, written_at, label_scope)
        if not (contract and _has_known_form(manifest, contract) and tenant in self.tenants):
            raise ForeignPack(pack)
        keys = (
            manifest.keys
            if kept is None
            else select_keys(manifest.keys, kept[slots_of(manifest.keys)])
        )
        return pack, Fingerprinter(keyring, tenant, manifest.contract).fingerprints(keys)


def _has_known_form(manifest: Manifest, contract: EngineBlockContract) -> bool:
    size = packing.stored_bytes(contract.block_bytes, bool(manifest.packing))
    return manifest.packing <= packing.VERSION and manifest.block_bytes == size


@functools.lru_cache(maxsize=256)
def _decoded(contract: bytes) -> EngineBlockContract | None:
    try:
        return decode(contract)
    except InvalidArgument:
        return None
