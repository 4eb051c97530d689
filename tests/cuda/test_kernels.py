"""The kernels give NumPy's bytes and CRCs, for any layout, and write nothing else."""

import contextlib
import math

import crc32c
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpucache.base import packing
from gpucache.base.deadline import Deadline
from gpucache.client.pages import gpu_copier, gpu_plan, gpu_rounds
from gpucache.client.pages.gpu import GpuPages
from gpucache.client.pages.interface import PageCopy
from gpucache.client.pages.layout import Layout, Part
from gpucache.cuda.crc_factors import _multiply, crc_factors, crc_of_zeros
from gpucache.cuda.device import open_device
from gpucache.errors import Fault
from gpucache.memory.spans import array_at
from gpucache.transport.checks import Checks
from gpucache.transport.data_path import Places
from tests.base.values import odd_values
from tests.support import fake_gpu
from tests.support.machines import GPUS

ROOM_BYTES, GUARD_BYTES = 160 << 20, 64


class Rig(contextlib.ExitStack):
    """Room for pages, and for blocks both on the GPU and in pinned memory."""

    def __init__(self, is_fake):
        super().__init__()
        self.is_fake, self.device = is_fake, (device := open_device(0))
        self.copier = self.enter_context(contextlib.closing(gpu_copier.GpuCopier(device)))
        self.enter_context(device.current())
        self.pages, self.on_gpu = device.allocate(ROOM_BYTES), device.allocate(ROOM_BYTES)
        self.on_host = device.allocate_pinned(ROOM_BYTES)
        self.callback(device.free, self.pages)
        self.callback(device.free, self.on_gpu)
        self.callback(device.free_pinned, self.on_host)

    def write(self, address, array):
        self.device.copy(address, array.ctypes.data, array.nbytes, 0)
        self.device.synchronize(0)

    def read(self, address, like):
        self.device.copy((found := np.empty_like(like)).ctypes.data, address, like.nbytes, 0)
        self.device.synchronize(0)
        return found


class Blocks:
    """Blocks in shuffled pages and slots, with guard bytes around each run and before each slot."""

    def __init__(self, rig, rng, count, shape, *, is_packed, on_gpu=0.0, skew=0, gap=0):
        layers, per_block, runs, run_bytes = self.shape = shape
        self.rig, self.rng, self.count, self.is_packed = rig, rng, count, is_packed
        self.raw_bytes, self.skew = math.prod(shape), skew
        self.size = packing.stored_bytes(self.raw_bytes, is_packed)
        page_count = count * per_block + 1
        self.pages = np.full((layers, page_count, runs, GUARD_BYTES + run_bytes), 0xEE, np.uint8)
        self.page_ids = rng.permutation(page_count)[1:].reshape(count, per_block)
        self.slots = np.full((count + 2, gap + self.size), 0xEE, np.uint8)
        self.slot_ids, self.gap = 1 + rng.permutation(count), gap
        self.are_on_gpu = np.sort(rng.random(count) < on_gpu)[self.slot_ids - 1]
        layer_stride, page_stride, run_stride, _ = self.pages.strides
        parts = tuple(
            Part(
                n,
                n * self.raw_bytes // layers,
                runs * run_bytes,
                rig.pages + n * layer_stride + GUARD_BYTES,
                page_stride,
                (runs,),
                (run_stride,),
                run_bytes,
            )
            for n in range(layers)
        )
        self.layout = Layout(parts, layers, self.raw_bytes, page_count, per_block, 0, [])

    def pages_with(self, raw):
        pages, shaped = self.pages.copy(), raw.reshape(self.count, *self.shape)
        pages[:, self.page_ids, :, GUARD_BYTES:] = shaped.swapaxes(0, 1)
        return pages

    def slots_with(self, stored, on_gpu):
        slots, chosen = self.slots.copy(), self.are_on_gpu == on_gpu
        slots[self.slot_ids[chosen], self.gap :] = stored[chosen]
        return slots

    def rooms(self):
        return {False: self.rig.on_host + self.skew, True: self.rig.on_gpu + self.skew}.items()

    def job(self, to_pages, checks, on_layers=None):
        bases = np.where(self.are_on_gpu, self.rig.on_gpu, self.rig.on_host) + self.skew + self.gap
        places = Places(bases + self.slot_ids * self.slots.strides[0], self.are_on_gpu)
        deadline = Deadline.after(120)
        return PageCopy(
            places, self.page_ids, to_pages, deadline, on_layers, self.is_packed, checks
        )

    def registered(self):
        return contextlib.closing(GpuPages(self.layout, self.rig.copier, self.rig.copier))

    def check_save(self, raw, verifies=True):
        stored, fit = raw, [True] * self.count
        if self.is_packed:
            stored = np.empty((self.count, self.size), np.uint8)
            fit = list(map(packing.pack, raw, stored))
        self.rig.write(self.rig.pages, pages := self.pages_with(raw))
        for _, address in self.rooms():
            self.rig.write(address, self.slots)
        zeros = np.zeros(self.count, np.uint32)
        checks = Checks.of(True, zeros.copy(), zeros if verifies else None)
        with self.registered() as registered, registered.copying(self.job(False, checks)):
            pass
        for on_gpu, address in self.rooms():
            found = self.rig.read(address, self.slots)
            assert np.array_equal(found, self.slots_with(stored, on_gpu))
        assert np.array_equal(self.rig.read(self.rig.pages, pages), pages)
        assert (~checks.rejected).tolist() == fit
        assert checks.checksums.tolist() == [crc32c.crc32c(each) * verifies for each in stored]
        return stored

    def check_load(self, stored, by_layer=False):
        """Some of the blocks are given a wrong checksum."""
        raw, layers = stored, []
        if self.is_packed:
            raw = np.empty((self.count, self.raw_bytes), np.uint8)
            list(map(packing.unpack, stored, raw))
        self.rig.write(self.rig.pages, self.pages)
        for on_gpu, address in self.rooms():
            self.rig.write(address, self.slots_with(stored, on_gpu))
        crcs = np.array(list(map(crc32c.crc32c, stored)), np.uint32)
        checks = Checks.of(False, crcs, salts := self.rng.integers(2, size=len(crcs), dtype="u4"))
        job = self.job(True, checks, (lambda *each: layers.append(each)) if by_layer else None)
        with self.registered() as registered, registered.copying(job):
            registered.discard([event for _, events in layers for event in events])
        assert np.array_equal(self.rig.read(self.rig.pages, self.pages), self.pages_with(raw))
        assert checks.rejected.tolist() == ((salts == 1) & (crcs != 0)).tolist()
        assert not by_layer or layers[-1][0] == self.shape[0]


@pytest.fixture(params=GPUS)
def rig(request, monkeypatch, tmp_path):
    if is_fake := request.param == "fake-gpu":
        fake_gpu.install(monkeypatch, tmp_path)
    with Rig(is_fake) as rig:
        yield rig


@st.composite
def arrangements(draw):
    run_bytes = draw(st.sampled_from([2, 16, 132, 144, 1001, 4096, 8192, 8208, 24576]))
    shape = (*(draw(st.sampled_from(each)) for each in ([1, 2, 5], [1, 2], [1, 3])), run_bytes)
    places = {
        "on_gpu": [0, 0.5, 1],
        "skew": [0, 0, 0, 1, 8],
        "gap": [0, 16],
        "is_packed": [1, 1, 0],
    }
    return shape, {name: draw(st.sampled_from(each)) for name, each in places.items()}


def for_any_arrangement(rig, check):
    @settings(max_examples=20 if rig.is_fake else 400, suppress_health_check=list(HealthCheck))
    @given(arrangements(), st.integers(1, 4), st.integers(0, 2**32), st.booleans(), st.data())
    def each(arrangement, count, seed, choice, data):
        shape, places = arrangement
        check(Blocks(rig, np.random.default_rng(seed), count, shape, **places), choice, data)

    each()


def test_any_values_are_stored_as_numpy_stores_them_and_come_back(rig):
    def check(blocks, choice, data):
        values = b"".join(data.draw(odd_values(blocks.raw_bytes)) for _ in range(blocks.count))
        raw = np.frombuffer(values, np.uint8).reshape(blocks.count, -1)
        blocks.check_load(blocks.check_save(raw, verifies=choice), by_layer=choice)

    for_any_arrangement(rig, check)


def test_damaged_blocks_give_numpy_s_values_and_stay_within_their_pages(rig):
    def check(blocks, choice, data):
        stored = blocks.rng.integers(256, size=(blocks.count, blocks.size), dtype=np.uint8)
        blocks.check_load(stored | data.draw(st.sampled_from([0, 0x0F, 0xFF])), by_layer=choice)

    for_any_arrangement(rig, check)


@pytest.mark.parametrize(
    ("count", "shape", "places"),
    [
        (60, (32, 1, 2, 32 << 10), {"is_packed": True, "on_gpu": 0.3}),
        (60, (32, 1, 16, 4 << 10), {"is_packed": False, "on_gpu": 0.7}),
        (60, (32, 1, 2, 32 << 10), {"is_packed": True, "on_gpu": 1}),
        (2, (61, 1, 512, 1152), {"is_packed": True}),
        (100, (61, 1, 1, 16 * 1152), {"is_packed": True, "skew": 2}),
    ],
    ids=["through the ring", "raw", "on the GPU", "larger than a slot", "odd addresses"],
)
@pytest.mark.gpu
@pytest.mark.parametrize("rig", ["gpu"], indirect=True)
def test_blocks_of_megabytes_agree_too(rig, count, shape, places):
    blocks = Blocks(rig, rng := np.random.default_rng(0), count, shape, **places)
    floats = rng.standard_normal((count, blocks.raw_bytes // 2), np.float32)
    floats[1, -4096:-1] *= 1e-9 ** rng.random(4095)  # One frame of this block overflows.
    raw = (floats.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    blocks.check_load(blocks.check_save(raw), by_layer=True)


def test_results_outlive_their_table_and_gather_all_the_bands_of_a_block(rig, monkeypatch):
    monkeypatch.setattr(gpu_rounds, "TABLE_WORDS", 8)
    monkeypatch.setattr(gpu_plan, "RING_SLOT_BYTES", 2 * packing.FRAME_BYTES)
    monkeypatch.setattr(gpu_copier, "_LEAST_DMA_BYTES", 1)
    blocks = Blocks(rig, rng := np.random.default_rng(0), 9, (3, 1, 3, 4000), is_packed=True)
    raw = rng.integers(256, size=(9, blocks.raw_bytes), dtype=np.uint8)
    raw[::2] &= 0x87
    blocks.check_load(blocks.check_save(raw), by_layer=True)


@pytest.mark.parametrize("rig", ["fake-gpu"], indirect=True)
def test_a_round_that_fails_while_it_is_queued_ends_before_another_may_take_its_table(
    rig, monkeypatch
):
    blocks = Blocks(rig, np.random.default_rng(0), 1, (1, 1, 1, 8192), is_packed=False)
    array_at(rig.on_host, blocks.slots.nbytes)[:] = 7
    landed = []

    class Lock:
        def acquire(self, *_, **__):
            return True

        def release(self):
            landed.append(array_at(rig.pages, blocks.pages.nbytes).tobytes().count(7))

    with blocks.registered() as registered, monkeypatch.context() as patched:
        patched.setattr(rig.copier, "_lock", Lock())
        rig.device._cu.fail("cuEventRecord")
        with pytest.raises(Fault), registered.copying(blocks.job(True, None)):
            pass
    assert landed == [8192]


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_factors_give_the_crc_when_they_are_applied_as_the_kernels_do(is_packed):
    """The fake driver does not read them."""
    frame_bytes, rows, words = (6240, 25, 2) if is_packed else (8192, 16, 4)
    stored = np.random.default_rng(0).bytes(packing.stored_bytes(20_001, is_packed))
    factors = crc_factors(20_001, is_packed)
    (next_row, next_word), lanes = factors[:448].reshape(2, 7, 32), factors[448:480].tolist()
    crc = crc_of_zeros(len(stored))
    for frame, factor in enumerate(factors[480:].tolist()):
        padded = stored[frame * frame_bytes :][:frame_bytes].ljust(rows * words * 128, b"\0")
        sums = np.zeros(32, np.uint32)
        for row in np.frombuffer(padded, "<u4").reshape(rows, 32, words):
            for tables, word in zip([next_row, *[next_word] * (words - 1)], row.T, strict=True):
                entries = [table[sums >> 5 * digit & 31] for digit, table in enumerate(tables)]
                sums = np.bitwise_xor.reduce([word, *entries])
        for own, lane in zip(sums.tolist(), lanes, strict=True):
            crc ^= _multiply(_multiply(own, factor), lane)
    assert crc == crc32c.crc32c(stored)
