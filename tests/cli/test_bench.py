import json
from unittest.mock import Mock

import pytest

from gpucache.cli import bench
from gpucache.cli.main import main
from gpucache.errors import Error, Unavailable
from gpucache.measuring import buffers, fetch
from gpucache.memory.spans import Spans
from gpucache.transport.checks import Checks
from tests.cli.commands import command, output
from tests.support.forked import ForkedServer

SMALL = ["bench", "--size", "8MiB", "--block-bytes", "512KiB", "--rounds", "1"]


@pytest.fixture(autouse=True)
def _quick_server(monkeypatch):
    monkeypatch.setattr(buffers, "EmbeddedServer", ForkedServer)


@pytest.mark.parametrize(
    ("only", "work"),
    [
        (
            "cpu",
            [
                "shared get",
                "shared put",
                "TCP get",
                "TCP put",
                "packed shared get",
                "packed shared put",
            ],
        ),
        pytest.param(
            "gpu",
            [
                "host tier to pages",
                "pages to host tier",
                "GPU tier to pages",
                "host tier to pages, packed",
                "pages to host tier, packed",
            ],
            marks=pytest.mark.gpu,
        ),
    ],
)
def test_each_row_stands_beside_its_floor(capsys, only, work):
    assert main([*SMALL, "--only", only, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    rows = report["rows"]
    assert report["packing_ratio"] == 1.313
    assert [row["work"] for row in rows] == work
    for row in rows:
        floor, ours = row["figures"].values()
        assert ours == row["figures"]["gpucache"]
        assert all(each["min"] == each["median"] == each["max"] > 0 for each in (floor, ours))


def test_a_path_that_loses_bytes_gets_no_rate(capsys, monkeypatch):
    monkeypatch.setattr(Spans, "copy_to", lambda *_: None)
    monkeypatch.setattr(Checks, "note_crcs", lambda *_: None)  # They would make it a miss.
    assert main([*SMALL, "--only", "cpu"]) == 1
    assert (
        capsys.readouterr().err.strip()
        == "gpucache bench: shared get gave wrong bytes; please report this"
    )


@pytest.mark.parametrize(("error", "status"), [(Unavailable, 0), (Error, 1)])
def test_only_what_the_machine_lacks_skips_the_rdma_row(capsys, monkeypatch, error, status):
    monkeypatch.setattr(bench, "open_device", Mock(side_effect=Unavailable("no GPU")))
    monkeypatch.setattr(buffers, "measure", Mock(return_value=[]))
    monkeypatch.setattr(buffers, "measure_packed", Mock(return_value=([], 1.3)))
    monkeypatch.setattr(fetch, "measure", Mock(side_effect=error("the cause")))
    assert main(SMALL) == status
    assert "the cause" in capsys.readouterr()[status]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--block-bytes", "1000"], "a multiple of 1 KiB"),
        (["--size", "1KiB"], "from 1 to"),
        (["--size", "64TiB", "--block-bytes", "1GiB"], "lower --size"),
    ],
)
def test_an_impossible_size_is_refused_in_one_line(capsys, flags, complaint):
    assert main(["bench", *flags]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line


@pytest.mark.rdma
def test_a_fetch_by_rdma_stands_beside_nixl_alone():
    report = json.loads(output(command(*SMALL, "--only", "rdma", "--json")))
    ((work, figures),) = ((row["work"], row["figures"]) for row in report["rows"])
    assert (work, *figures) == (
        "fetch by RDMA",
        "NIXL alone",
        "gpucache",
        "by the servers' CPU time",
        "by the fetching server's CPU time",
    )
    assert all(each["min"] > 0 for each in figures.values()) and "/" in report["rdma_transport"]
