"""The cold tier's objects: they follow `docs/protocol.md`, and no damage goes unnoticed."""

import json
import struct
from pathlib import Path

import msgpack
import msgspec
import numpy as np
import pytest
import xxhash
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDFExpand

from gpucache.cold import format as fmt
from gpucache.cold.faults import ColdFault, Trouble
from gpucache.cold.format import HEADER_BYTES, Header, Kind
from gpucache.cold.keyring import Keyring
from gpucache.cold.pack import OpenPack, ReadTarget
from gpucache.contract import encode
from gpucache.memory.spans import Spans
from tests.cold.rig import Place, soon
from tests.support.blocks import blocks_for, chain, contract_of

SAMPLE = Path(__file__).parents[1] / "released" / "cold_format_1"
# Keys 1 and 2 were invalidated, and key 1 put again. The other model was flushed.
KEPT, FLUSHED = contract_of(100), contract_of(100, model="test/flushed")
KEYS = [bytes([number]) * 32 for number in range(4)]


@pytest.fixture(scope="module")
def shared_place(tmp_path_factory):
    home = tmp_path_factory.mktemp("format")
    return Place(home, home / "cold")


def read(place, name, places, size):
    """Reads to descending addresses, and checks that a byte between the blocks is untouched."""
    opened = OpenPack(place.keyring, name, place.adapter.get(f"manifests/{name}", 1 << 20, soon()))
    memory = np.full((len(places), size + 1), 7, np.uint8)
    addresses = memory.ctypes.data + (size + 1) * np.arange(len(places))[::-1]
    into = ReadTarget(Spans.of(addresses, size), size)
    opened.read_into(place.adapter, np.array(places), into, soon())
    assert into.filled_bytes == len(places) * size
    assert (memory[:, size] == 7).all()
    return [row[:size].tobytes() for row in memory[::-1]]


def test_the_sample_follows_from_the_document():
    keys = json.loads((SAMPLE / "cold.key").read_text())["keys"]

    def derive(number, *parts):
        info = b"".join(
            struct.pack("<I", len(each)) + each for each in (b"gpucache cold 1", *parts)
        )
        return HKDFExpand(SHA256(), 32, info).derive(bytes.fromhex(keys[str(number)]))

    def opened(path, kind, *identity):
        data = path.read_bytes()
        magic, version, its_kind, number, cluster, name = struct.unpack_from("<8sHHI8s16s", data)
        assert (magic, version, its_kind, name.hex()) == (b"GPUCOLD\n", 1, kind, path.name)
        assert cluster == derive(0, b"cluster")[:8]
        key = derive(number, b"object", data[:40], *identity)
        return AESGCM(key).decrypt(bytes(12), data[40:], None)

    def maps(folder, kind):
        paths = (SAMPLE / "cold" / folder).iterdir()
        return {path.name: msgpack.unpackb(opened(path, kind)) for path in paths}

    def mark(key):
        cipher = algorithms.AES(derive(0, b"marks", b"default", encode(KEPT)))
        return Cipher(cipher, modes.CBC(bytes(16))).encryptor().update(key)[16:24]

    manifests, tombstones = maps("manifests", 2), maps("tombstones", 3)
    for name, manifest in manifests.items():
        stored = [manifest["keys"][at : at + 32] for at in range(0, len(manifest["keys"]), 32)]
        blocks = blocks_for(KEPT, stored)
        identity = (manifest["tenant"].encode(), manifest["contract"])
        assert opened(SAMPLE / "cold/payloads" / name, 1, *identity) == b"".join(blocks)
        assert manifest["digests"] == b"".join(map(xxhash.xxh3_64_digest, blocks))
        assert manifest["after"].hex() in (tombstones if stored == KEYS[1:2] else [""])
    assert {(each["marks"], each["scope"]) for each in tombstones.values()} == {
        (mark(KEYS[1]) + mark(KEYS[2]), b""),
        (b"", derive(0, b"scope", b"", b"", b"=test/flushed")[:16]),
    }
    [renewal] = maps("renewals", 4).values()
    assert len(manifests) == 3
    assert renewal["packs"].hex() in manifests


@pytest.mark.parametrize("size", [1, 100, 4096, 30_000, 65_535, 65_536, (1 << 20) + 1])
def test_any_blocks_of_a_pack_are_read_into_scattered_memory(shared_place, size):
    contract = contract_of(size)
    keys = chain(contract, 6)
    name, blocks = shared_place.plant(keys, contract=contract), blocks_for(contract, keys)
    for places in ([0], [3], [5], [0, 1, 2], [1, 2, 4, 5], [5, 4, 3], [4, 1, 1, 5, 2], range(6)):
        assert read(shared_place, name, places, size) == [blocks[at] for at in places]


@pytest.mark.parametrize("kind", [Kind.MANIFEST, Kind.PAYLOAD])
def test_no_flipped_bit_and_no_cut_goes_unnoticed(shared_place, kind):
    name = shared_place.plant(KEYS[:2], contract=KEPT)
    path = shared_place.home / "cold" / kind.path(name)
    data = path.read_bytes()
    # A payload's header is not read: its key is derived from the manifest's.
    for at in range(HEADER_BYTES * (kind is Kind.PAYLOAD), len(data), 3):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ColdFault):
                read(shared_place, name, [0, 1], 100)


@pytest.mark.parametrize("size", [100, 30_000, (1 << 20) + 1])
@pytest.mark.parametrize("wrong", range(4))
def test_each_block_must_match_its_digest_even_under_a_good_seal(shared_place, size, wrong):
    keyring, contract = shared_place.keyring, contract_of(size)
    name = shared_place.plant(KEYS, contract=contract)
    path = shared_place.home / "cold" / Kind.MANIFEST.path(name)
    manifest = fmt.unseal(keyring, name, path.read_bytes(), fmt.Manifest)[1]
    digests = bytearray(manifest.digests)
    digests[wrong * fmt.DIGEST_BYTES] ^= 1
    path.write_bytes(fmt.seal(keyring, name, msgspec.structs.replace(manifest, digests=digests)))
    others = [at for at in range(4) if at != wrong]
    blocks = blocks_for(contract, KEYS)
    assert read(shared_place, name, others, size) == [blocks[at] for at in others]
    with pytest.raises(ColdFault, match="wrong digest"):
        read(shared_place, name, range(4), size)


@pytest.mark.parametrize(
    "plain",
    [b"\x81\xa1x" + b"\x91" * 5000 + b"\0", b"\x81\xa6tenant\xa1\xff"],
    ids=["deep", "utf-8"],
)
def test_nonsense_under_a_good_seal_is_corrupt(plain):
    keyring, name = Keyring.create(), "ab" * 16
    header = Header.new(keyring, Kind.MANIFEST, name)
    with pytest.raises(ColdFault, match="is damaged"):
        OpenPack(
            keyring, name, header.packed() + header.cipher(keyring).encrypt(bytes(12), plain, None)
        )


def test_a_pack_gives_blocks_only_to_their_tenant_contract_and_keys(shared_place):
    name = shared_place.plant(KEYS[:2], contract=KEPT)
    opened = OpenPack(shared_place.keyring, name, shared_place.objects()[f"manifests/{name}"])
    assert opened.places("default", encode(KEPT), KEYS[1::-1]) == [1, 0]
    for tenant, contract, keys in [
        ("bob", KEPT, KEYS[:1]),
        ("default", FLUSHED, KEYS[:1]),
        ("default", KEPT, KEYS),
    ]:
        with pytest.raises(ColdFault) as raised:
            opened.places(tenant, encode(contract), keys)
        assert raised.value.trouble is Trouble.OTHER_IDENTITY


def test_a_revoked_target_is_not_touched(shared_place):
    name = shared_place.plant(KEYS[:1], contract=KEPT)
    data = shared_place.adapter.get(f"manifests/{name}", 1 << 20, soon())
    memory = np.zeros(100, np.uint8)
    target = ReadTarget(Spans.at(memory.ctypes.data, 100), 100)
    target.revoke()
    with pytest.raises(ColdFault):
        OpenPack(shared_place.keyring, name, data).read_into(
            shared_place.adapter, np.array([0]), target, soon()
        )
    assert not memory.any()
