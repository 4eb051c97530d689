"""The parts of the RDMA path that need no NIXL, and what is said where it cannot run."""

import logging
import resource
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

import gpucache
from gpucache.base.deadline import Deadline
from gpucache.base.threads import ThreadPool
from gpucache.errors import Cause, Fault
from gpucache.server import settings
from gpucache.transport.rdma import agent, environment, pairs
from gpucache.transport.rdma.path import merged
from gpucache.transport.rdma.regions import Region, Regions
from gpucache.transport.wire import messages as m
from tests.cli.commands import command
from tests.support.servers import status


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Adds a port to a machine that has no card, and no UCX_TLS."""
    monkeypatch.delenv("UCX_TLS", raising=False)
    monkeypatch.setattr(environment, "CARDS", tmp_path / "cards")
    monkeypatch.setattr(environment, "CARD_FILES", tmp_path)

    def add(card, state):
        (port := tmp_path / f"cards/{card}/ports/1").mkdir(parents=True)
        (port / "state").write_text(state)

    return add


def test_each_thing_that_is_missing_is_named_with_its_cure(machine, monkeypatch, tmp_path):
    def complaint(*devices):
        with pytest.raises(gpucache.Unavailable) as refusal:
            environment.environment_for(devices)
        return str(refusal.value)

    for inherited in ("all", "^cuda_ipc", "tcp,rc_x", ""):
        monkeypatch.setenv("UCX_TLS", inherited)
        assert "no RDMA device; load its card's driver, or set UCX_TLS=tcp" in complaint()
    machine("mlx5_0", "1: DOWN\n")
    assert "no port of an RDMA device is active (mlx5_0:1)" in complaint()
    machine("mlx5_1", "4: ACTIVE\n")
    assert "'mlx5_1' is no active port of an RDMA device; name some of mlx5_1:1" in complaint(
        "mlx5_1"
    )
    assert "can open no RDMA device" in complaint("mlx5_1:1")
    (tmp_path / "uverbs0").touch()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")
    monkeypatch.setenv("UCX_RCACHE_ENABLE", "y")
    found = environment.environment_for(["mlx5_1:1"])
    assert [found[f"UCX_{each}"] for each in ("TLS", "NET_DEVICES", "RCACHE_ENABLE")] == [
        "ib,cuda_copy",
        "mlx5_1:1",
        "n",
    ]
    assert "secret" not in found.values()
    for given, used in {"tcp": "tcp,cuda_copy", "all": "all", "^tcp": "^tcp"}.items():
        monkeypatch.setenv("UCX_TLS", given)
        assert environment.environment_for(())["UCX_TLS"] == used
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)
    assert environment.environment_for(())["UCX_NET_DEVICES"] == "mlx5_1:1"
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8 << 20, 8 << 20))
    monkeypatch.setattr(environment, "OWN_STATUS", own := tmp_path / "status")
    own.write_text("CapEff:\t0000000000004000\n")
    assert environment.environment_for((), 1 << 30)
    own.write_text("CapEff:\t0000000000003fff\n")
    with pytest.raises(gpucache.Unavailable, match=r"lock 1 GiB.*limited to 8 MiB, so set ulimit"):
        environment.environment_for((), 1 << 30)
    monkeypatch.setattr(agent, "_BUILDS", ["no_such_nixl"])
    assert "pip install 'gpucache[rdma]'" in complaint()


@pytest.mark.parametrize(
    ("text", "flag", "enabled"),
    [
        ("", None, False),
        ("", True, True),
        ("rdma = true", None, True),
        ('[rdma]\ndevices = ["mlx5_0:1"]', None, False),
        ('[rdma]\ndevices = ["mlx5_0:1"]', True, True),
        ("[rdma]\nenabled = true", None, True),
    ],
)
def test_it_is_off_unless_the_flag_or_the_config_turns_it_on(tmp_path, text, flag, enabled):
    (config := tmp_path / "config.toml").write_text(text)
    devices = ("mlx5_0:1",) if "devices" in text else ()
    assert settings.load(config, rdma=flag).rdma == settings.RdmaSettings(enabled, devices)


def test_blocks_are_merged_only_where_both_ends_are_contiguous():
    here, there = np.array([0, 10, 20, 30, 50, 60]), np.array([100, 110, 200, 210, 220, 230])
    assert merged(here, there, 10).tolist() == [[0, 100, 20], [20, 200, 20], [50, 220, 20]]


def test_an_address_is_found_only_within_a_region():
    regions = Regions()
    for number, address in ((7, 3000), (8, 1000)):
        regions.add(Region(number, address, 500, None))
    found = regions.locate(np.array([1000, 3499, 1499]))
    assert np.array(found).tolist() == [[8, 7, 8], [0, 499, 499]]
    regions.remove(7)
    assert [regions.locate(np.array([each])) for each in (999, 1500, 3000)] == [None] * 3


def test_a_pair_that_cannot_connect_says_why_once_and_is_tried_again_ever_later(
    monkeypatch, caplog
):
    def done(outcome):
        future = Future()
        (future.set_exception if isinstance(outcome, Fault) else future.set_result)(outcome)
        return future

    def read(*_, on_gpu):
        probes.append(clock.now)
        return [done(None if clock.now > 700 else Fault(Cause.UNREACHABLE, "no route"))]

    probes, jobs, clock = [], [], SimpleNamespace(now=0)
    monkeypatch.setattr(pairs, "SYSTEM", SimpleNamespace(now=lambda: clock.now))
    monkeypatch.setattr(ThreadPool, "start", lambda _, job: jobs.append(job))
    control = SimpleNamespace(address="far:1", ask=lambda *_: done(m.MemoryKey("agent", b"key")))
    orders = dict.fromkeys(["learn", "register"], lambda _: done(SimpleNamespace(address=0)))
    process = SimpleNamespace(is_alive=True, read=read, **orders)
    shared = pairs.Pairs(lambda: process, Regions(), ThreadPool(), 6)
    caplog.set_level(logging.INFO)
    while not shared.link(control, "agent", Deadline.after(60)):
        while jobs:
            jobs.pop()()
        assert shared.on_lanes() == ["far:1: a first read failed: no route"]
        clock.now += 1
    assert probes == [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 811]
    shared.note_read(control.address, 1)
    for _ in range(3):
        shared.note_lanes(
            control.address, shared.link(control, "agent", Deadline.after(60)), "some"
        )
        shared.note_read(control.address, 1)
    assert [each.getMessage() for each in caplog.records] == [
        "blocks from far:1 come by lanes, not by RDMA: a first read failed: no route",
        "blocks from far:1 come by RDMA again",
        "blocks from far:1 come by lanes, not by RDMA: some",
    ]


@pytest.mark.rdma
def test_doctor_reads_through_nixl_and_names_the_transport():
    (line,) = (each for each in command("doctor", "--rdma").stdout.splitlines() if "rdma" in each)
    assert line.startswith("passed") and "NIXL read 16 MiB over " in line and "/" in line


@pytest.mark.rdma
def test_a_server_starts_only_if_nixl_does(start_server, monkeypatch):
    assert status(start_server(config="rdma = true"))["budget"]["staging_bytes"] >= 256 << 20
    monkeypatch.setenv("UCX_TLS", "no_such_transport")
    with pytest.raises(gpucache.ConfigError, match=r"NIXL does not start.*check UCX_TLS"):
        start_server(config="rdma = true")
