"""The connector's figures, from the scheduler's stats to the series that vLLM serves."""

import functools
import logging
import os
import re
import signal
from pathlib import Path

import msgspec
import prometheus_client as prometheus
import pytest
from toy_configs import BLOCK
from toy_engine import prompt

from gpucache.engines.vllm import GpucacheConnector
from gpucache.testing import EmbeddedServer
from tests.support.servers import eventually

PROMPT = prompt(10 * BLOCK + 5)


class Scraper:
    """Does what vLLM's API server does with the stats of an engine's steps."""

    def __init__(self, engine):
        self.registry = prometheus.CollectorRegistry()
        kinds = (prometheus.Counter, prometheus.Gauge, prometheus.Histogram)
        types = {kind: functools.partial(kind, registry=self.registry) for kind in kinds}
        config, connector = engine.scheduler.vllm_config, engine.scheduler.connector
        metrics = GpucacheConnector.build_prom_metrics(config, types, ["engine"], {0: ["0"]})
        take = connector.get_kv_connector_stats

        def take_and_observe():
            if stats := take():
                metrics.observe(msgspec.msgpack.decode(msgspec.msgpack.encode(stats.data)))
            return stats

        connector.get_kv_connector_stats = take_and_observe

    def __call__(self, name, **labels):
        return self.registry.get_sample_value(f"vllm:gpucache_{name}", {"engine": "0", **labels})


@pytest.mark.parametrize("path", ["shared", "tcp"])
def test_a_hit_is_counted_by_its_source_with_the_bytes_of_every_rank(start, path):
    writer = start(tp=2, options={"data_path": path})
    reader = start(
        tp=2, options={"data_path": path}, changes={"kv_transfer_config.kv_role": "kv_consumer"}
    )
    saved, loaded = Scraper(writer), Scraper(reader)
    writer.generate(PROMPT)
    assert reader.generate(PROMPT).hit == 10 * BLOCK
    size_bytes = 10 * sum(contract.block_bytes for contract in reader.contracts())
    # Each worker also stores a marker of two bytes at the start, if it may be on another node.
    assert saved("saved_bytes_total", path=path) - size_bytes in (0, 4)
    assert loaded("loaded_bytes_total", path=path) == size_bytes
    assert loaded("hits_total", source=path) == loaded("load_seconds_count", source=path) == 1
    assert loaded("hit_tokens_total", source=path) == 10 * BLOCK
    assert loaded("load_seconds_sum", source=path) > 0
    assert loaded("hits_total", source="cold") == saved("shed_saves_total") == 0


@pytest.mark.usefixtures("_patient")
def test_shed_saves_are_counted(start, gate, monkeypatch):
    monkeypatch.setattr("gpucache.engines.vllm.execution.worker.SAVE_BACKLOG_S", 0)
    figure = Scraper(engine := start())
    gate.clear()
    for seed in range(6):
        engine.run(until=engine.add(prompt(2 * BLOCK + 1, seed)).request.is_finished)
    engine.step()
    gate.set()
    engine.run()
    assert figure("shed_saves_total") == figure("faults_total", cause="busy") == 2


@pytest.mark.release
def test_an_outage_and_its_end_show_in_the_metrics_and_in_vllms_log(start, own_server, request):
    start()  # vLLM replaces its logger's handlers when its first engine starts.
    lines, handler, log = [], logging.Handler(), logging.getLogger("vllm")
    handler.emit = lambda record: lines.append(record.getMessage())
    log.addHandler(handler)
    request.addfinalizer(lambda: log.removeHandler(handler))
    figure, seeds = Scraper(engine := start(server=own_server)), iter(range(10**6))

    def shards_down():
        engine.generate(prompt(2 * BLOCK + 1, next(seeds)))
        return figure("shards_down")

    assert sum(f"on its server, in blocks of {BLOCK} tokens" in line for line in lines) == 1
    os.kill(own_server.pid, signal.SIGKILL)
    eventually(lambda: shards_down() == 1 and figure("faults_total", cause="unreachable"))
    with EmbeddedServer("64MiB", state_dir=own_server.state_dir, listen=own_server.address):
        eventually(lambda: shards_down() == 0)
        for event in ("down", "back"):  # The scheduler and the worker each have a client.
            said = f"the server at {own_server.address} is {event}"
            eventually(lambda said=said: sum(said in line for line in lines) == 2)


def test_the_log_gets_sums_the_mean_time_and_the_latest_level():
    logged = GpucacheConnector.build_kv_connector_stats()
    for down, seconds in [(2, [0.1, 0.2]), (1, [0.6])]:
        step = {"hits.tcp": len(seconds), "load_seconds.tcp": seconds, "shards_down": down}
        logged.aggregate(GpucacheConnector.build_kv_connector_stats(step))
    assert logged.reduce() == {"hits.tcp": 3, "load_seconds.tcp": 0.3, "shards_down": 1}


def test_the_manual_lists_exactly_the_metrics(start):
    page = (Path(__file__).parents[3] / "docs/monitoring.md").read_text()
    rows = re.findall(r"^\| (`.*?) \|", page.partition("| In vLLM |")[2].partition("\n\n")[0], re.M)
    listed = {name.removesuffix("_total") for name in re.findall(r"`(\w+)`", " ".join(rows))}
    served = Scraper(start()).registry.collect()
    assert listed == {each.name.removeprefix("vllm:gpucache_") for each in served}
