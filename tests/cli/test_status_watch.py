import copy
import signal
import subprocess

import pytest
from rich.console import Console

from gpucache.cli.status.fleet import ShardAnswer
from gpucache.cli.status.watch import Poll, picture
from gpucache.transport.wire.status import from_json_object
from tests.cli.commands import command, complaint, contract, heed_ctrl_c, words_for
from tests.cli.test_status import TOKENS, ask, store
from tests.support.servers import eventually, status


def shown(before, after):
    polls = [
        Poll(
            at,
            "fleet",
            [ShardAnswer(n, s and from_json_object(s), None) for n, s in reports.items()],
        )
        for at, reports in ((0, before), (2, after))
    ]
    console = Console(width=200)
    with console.capture() as captured:
        console.print(picture(*polls))
    return captured.get()


def row(text, name):
    return next(" ".join(line.split()) for line in text.splitlines() if line.startswith(name))


@pytest.fixture
def client(server):
    with server.connect(timeout=60) as client:
        yield client


def test_rates_cover_the_time_between_two_polls_and_add_up_over_shards(server, client):
    store(client, contract(), b"earlier")
    before = status(server)
    store(client, contract())
    assert len(client.cache(contract()).get(contract().keys(range(128)))) == 4
    eventually(lambda: not status(server)["leases"])  # A get's misses count when its lease ends.
    after = status(server)
    text = shown({"one": before, "two": before}, {"one": after, "two": after, "three": None})
    assert row(text, "one").endswith("32 KiB 64 MiB 0 B 50.0% 8 KiB 8 KiB")
    assert row(text, "all").endswith("64 KiB 128 MiB 0 B 50.0% 16 KiB 16 KiB")
    assert row(text, "three") == "three no answer"


def test_a_contract_that_hits_on_one_shard_is_not_blamed(server, client):
    store(client, contract())
    assert ask(client, contract(revision="two")) == 0
    missing = status(server)
    assert "revision: asked 'two', stored 'one'" in shown({}, {"one": missing})
    hitting = copy.deepcopy(missing)
    for keyspace in hitting["contracts"]:
        keyspace["found_blocks"] = 1
    assert "never hit" not in shown({}, {"one": missing, "two": hitting})


def test_a_time_without_hits_is_explained(start_server):
    server = start_server("64KiB")

    def remarks_on(work):
        before = status(server)
        work()
        return shown({"one": before}, {"one": status(server)})

    def churn():
        for salt in range(20):
            assert not client.cache(contract()).lookup(contract().keys(TOKENS, b"%d" % salt))
            store(client, contract(), b"%d" % salt)

    with server.connect(timeout=60) as client:
        assert "No engine asks" in remarks_on(lambda: None)
        assert "ask but save nothing" in remarks_on(lambda: ask(client, contract()))
        assert "estimates other sizes" in remarks_on(churn)
        command("cluster", "drain", server=server)
        keys = contract().keys(TOKENS, b"19")
        assert "1 requests met a drain" in remarks_on(lambda: client.cache(contract()).get(keys))


def test_watching_outlasts_the_server_and_ends_on_ctrl_c(server):
    words = words_for("status", "--watch", server=server)
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
    ) as watch:
        try:
            assert any("serving" in line for line in watch.stdout)
            server.close()
            assert any("no answer" in line for line in watch.stdout)
        finally:
            watch.send_signal(signal.SIGINT)
        watch.communicate()
    assert watch.returncode == 130


def test_watching_nothing_is_one_line():
    assert "no server address" in complaint(command("status", "--watch"))
