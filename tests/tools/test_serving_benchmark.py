"""The logic of benchmarks/serving.py, around a toy engine. Nothing here needs vLLM."""

import asyncio
import contextlib
import dataclasses
import importlib.util
import itertools
import json
import random
import shutil
import socket
import subprocess
import sys
import types
from pathlib import Path

import pytest

import gpucache
from tests.support.blocks import contract_of

sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))

import serving
from serving_parts import child, coordinator, figures, gil
from serving_parts.caches import CACHES, transfer_config
from serving_parts.check import Finding, Verdict, check_loads
from serving_parts.engine import Answer, Engine
from serving_parts.link import Carried, Link, Rates
from serving_parts.lmcache_server import LmcacheServer
from serving_parts.machine import Gpu, Machine
from serving_parts.model import SHAPES, Model
from serving_parts.process import ChildFailed
from serving_parts.rows import ROWS
from serving_parts.server import Server, Traffic
from serving_parts.shaper import Pace
from serving_parts.sizes import GIB, Refusal, Sizes, derive, groups

BLOCK = 64
LLAMA = Model("llama", True, "bfloat16", 128256, 131072, 128 << 10, 15 * GIB, 1, "0.35.0", "2.11")
BLOCK_BYTES = BLOCK * LLAMA.kv_bytes_per_token
H100 = Machine(Gpu("H100", "GPU-0", "580", 80 * GIB, 79 * GIB), "Xeon", 16, 120 * GIB, "boot")
DEFAULTS = {name: cache for name, cache in CACHES.items() if cache.is_default}


class ToyEngine:
    """A block's KV is a hash of the KV before it, and an answer is a hash of all the prompt's KV.

    `load` stands for the connector: it gets the saved KV and what the page held before.
    """

    random_tokens = Engine.random_tokens
    block_tokens, model, link = BLOCK, LLAMA, None

    def __init__(self, cache="shared", load=lambda saved, page: saved, kv_tokens=8192):
        self.cache, self.sizes = CACHES[cache], Sizes.of(LLAMA, kv_tokens, GIB)
        self.server = self if self.cache.has_server else None
        self.requests, self.running, self.most_running = [], 0, 0
        self._load, self._own, self._pages, self._saved = load, set(), {}, {}
        self._computed = self._saved_bytes = 0
        self._sign = 1

    async def ask(self, prompt, new_tokens, *, logprobs=False, salt=""):
        self.requests.append(list(prompt))
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        await asyncio.sleep(0)
        self.running -= 1
        key, kv, cached = salt, 0, 0
        tokens = [*prompt, *[7] * (new_tokens - 1)]
        for start in range(0, len(tokens) - BLOCK + 1, BLOCK):
            key = hash((key, block := tuple(tokens[start : start + BLOCK])))
            may_hit = cached == start and start + BLOCK < len(prompt)
            if may_hit and (found := self._find(key)) is not None:
                self._pages[key], cached = found, start + BLOCK
            else:
                self._pages[key] = hash((kv, block, self._sign))
                self._save(key)
            self._own.add(key)
            kv = hash((kv, self._pages[key]))
        self._computed += len(tokens) - cached
        gaps_s = [0.001 * n for n in range(1, new_tokens)]
        return Answer([7] * new_tokens, [self.logprob(kv)], 0.25, gaps_s)

    def logprob(self, kv):
        return kv

    def _find(self, key):
        if key in self._own:
            return self._pages[key]
        return self._load(self._saved[key], self._pages.get(key, 0)) if key in self._saved else None

    def _save(self, key):
        if self.cache.connector and key not in self._saved:
            self._saved[key] = self._pages[key]
            self._saved_bytes += BLOCK_BYTES

    def take_traffic(self):
        saved_bytes, self._saved_bytes = self._saved_bytes, 0
        return Traffic(saved_bytes, 0, 0)

    async def settle(self):
        pass

    begin_turn = settle

    def switch(self):
        pass

    end_turn = switch

    async def forget(self, *, zero_pages=False):
        self._own.clear()
        if zero_pages:
            self._pages.clear()

    def computed_tokens(self):
        return self._computed

    def negate_embeddings(self):
        self._sign *= -1


def failed_checks(engine):
    findings = asyncio.run(check_loads(engine, [1024]))
    assert len(findings) == 3
    return {each.name: each.verdict for each in findings if not each.passed}


def repeats_of(row, engine, count):
    async def take():
        async with contextlib.aclosing(ROWS[row].repeats(engine, random.Random(row))) as repeats:
            return [await anext(repeats) for _ in range(count)]

    return asyncio.run(take())


class TestTheCheck:
    def test_a_cache_that_returns_what_it_saved_passes(self):
        assert failed_checks(ToyEngine()) == {}

    @pytest.mark.parametrize(
        "load", [lambda saved, page: saved + 1, lambda saved, page: page], ids=["wrong", "no copy"]
    )
    def test_a_load_that_leaves_other_kv_in_a_page_fails(self, load):
        assert failed_checks(ToyEngine(load=load))["1024 tokens"] is Verdict.DIFFERS

    def test_right_answers_that_were_computed_again_fail(self):
        failed = failed_checks(ToyEngine(load=lambda saved, page: None))
        assert list(failed.values()) == [Verdict.NOT_LOADED] * 3

    def test_one_dropped_block_is_tried_again(self):
        drops = iter([True])
        engine = ToyEngine(load=lambda saved, page: None if next(drops, False) else saved)
        assert failed_checks(engine) == {}

    def test_the_control_fails_where_answers_do_not_depend_on_the_kv(self):
        engine = ToyEngine()
        engine.logprob = lambda kv: 0
        assert failed_checks(engine) == {"control with one block altered": Verdict.EQUAL}

    def test_answers_that_vary_by_themselves_do_not_pass_the_control(self):
        engine, draw = ToyEngine(), random.Random(0)
        engine.logprob = lambda kv: draw.random()
        assert list(failed_checks(engine).values()) == [Verdict.NO_REFERENCE] * 3


class TestTheRows:
    @pytest.mark.parametrize(
        ("cache", "shares"),
        [
            ("none", {"hit_percent": 0}),
            ("resident", {"hit_percent": 93.75}),
            ("simple", {"hit_percent": 93.75}),
            ("shared", {"hit_percent": 93.75, "saved_percent": 100}),
        ],
    )
    def test_a_first_token_comes_from_the_cache_under_test(self, cache, shares):
        expected = {"first_token_ms": 250, **shares}
        assert repeats_of("first-token-1k", ToyEngine(cache), 2) == [expected] * 2

    def test_prompts_that_never_come_back_are_all_saved_and_never_hit(self):
        engine = ToyEngine()
        for each in repeats_of("no-hits-decode", engine, 2):
            assert (each["hit_percent"], each["saved_percent"]) == (0, 100)
            assert (each["gap_p50_ms"], each["gap_p99_ms"]) == (128, 253)
        assert (len(engine.requests), engine.most_running) == (2 * 16, 8)

    def test_chats_hit_from_their_first_timed_turn_and_never_outgrow_their_sizes(self):
        engine, row = ToyEngine(), ROWS["chats-short"]
        repeats = repeats_of("chats-short", engine, 4)
        assert repeats[0]["hit_percent"] == pytest.approx(100 * 1024 / 1096)
        assert repeats[3]["hit_percent"] == repeats[0]["hit_percent"]
        assert {each["saved_percent"] for each in repeats} == {100}
        assert max(map(len, engine.requests)) + row.new_tokens == row.request_tokens

    def test_a_declined_hit_is_no_lost_save(self):
        engine = ToyEngine()
        engine._find = lambda key: None
        for each in repeats_of("chats-short", engine, 3):
            assert (each["hit_percent"], each["saved_percent"]) == (0, 100)

    def test_a_block_that_was_dropped_counts_as_lacking_in_the_next_turn(self):
        engine = ToyEngine()
        engine.take_traffic = iter([Traffic(n * BLOCK_BYTES, 0, 0) for n in (0, 51)]).__next__
        (turn,) = repeats_of("chats-short", engine, 1)
        assert turn["saved_percent"] == 100 * 51 / (12 * 17)

    def test_the_links_shares_are_of_its_measured_rate(self, monkeypatch):
        engine = ToyEngine("tcp-slow")
        kept_bytes = 16 * 5 * BLOCK_BYTES
        carried = Carried(3 * kept_bytes // 2, kept_bytes)
        rates = Rates(2 * kept_bytes, 10 * kept_bytes)
        engine.link = types.SimpleNamespace(rates=rates, take_carried=lambda: carried)
        clock = types.SimpleNamespace(perf_counter=lambda: len(engine.requests) / 16)
        monkeypatch.setattr(figures, "time", clock)
        (repeat,) = repeats_of("no-hits-decode", engine, 1)
        assert [repeat[f"link_{each}_percent"] for each in ("kept", "up", "down")] == [50, 75, 10]

    def test_long_decodes_run_all_at_once_behind_prompts_that_vllm_still_holds(self):
        engine = ToyEngine(kv_tokens=SHAPES["small"].kv_tokens)
        (turn,) = repeats_of("long-decodes", engine, 1)
        assert (engine.most_running, turn["saved_percent"]) == (32, 100)
        assert turn["hit_percent"] > 99
        assert min(map(len, engine.requests)) == 32 << 10

    def test_every_cache_gets_the_same_prompts(self):
        engines = [ToyEngine("none"), ToyEngine("tcp")]
        for engine in engines:
            repeats_of("chats-short", engine, 1)
        assert engines[0].requests == engines[1].requests


class TestTheSizes:
    def test_an_h100_gets_the_full_sizes_and_two_engines_at_once_where_they_fit(self):
        sizes = derive(LLAMA, H100, DEFAULTS)
        assert (sizes.kv_bytes, sizes.host_bytes) == (16 * GIB, 40 * GIB)
        assert sizes.own_cache_bytes(CACHES["resident"]) == 48 * GIB
        pairs = [["none", "offloading"], ["simple", "shared"], ["tcp", "tcp-slow"]]
        assert groups(DEFAULTS, sizes, H100, 8) == [*pairs, ["gpu-tier"], ["resident"]]

    def test_chats_outgrow_vllms_own_cache_and_fit_in_the_others(self):
        sizes = derive(LLAMA, H100, DEFAULTS)
        for row in (ROWS["chats-long"], ROWS["chats-short"]):
            assert row.count * row.opening_tokens * LLAMA.kv_bytes_per_token > sizes.kv_bytes
            most_bytes = row.count * row.request_tokens * LLAMA.kv_bytes_per_token
            assert most_bytes <= min(sizes.host_bytes, sizes.gpu_tier_bytes)

    def test_long_decodes_fit_the_small_shape_beside_a_second_engine_and_not_the_large_one(self):
        model = dataclasses.replace(LLAMA, kv_bytes_per_token=12 << 10, weight_bytes=2 * GIB)
        caches = {name: CACHES[name] for name in ("shared", "tcp")}
        sizes = derive(model, H100, caches, most_kv_tokens=SHAPES["small"].kv_tokens)
        assert ROWS["long-decodes"].fits(sizes)
        assert groups(caches, sizes, H100, 2) == [["shared", "tcp"]]
        assert not ROWS["long-decodes"].fits(derive(LLAMA, H100, caches))

    def test_a_smaller_card_gets_the_most_that_fits_every_chosen_cache(self):
        small = dataclasses.replace(H100, gpu=dataclasses.replace(H100.gpu, free_bytes=25 * GIB))
        assert derive(LLAMA, small, {"shared": CACHES["shared"]}).kv_bytes == 6 * GIB
        assert derive(LLAMA, small, DEFAULTS).kv_bytes == 2 * GIB

    @pytest.mark.parametrize(
        ("change", "kv_tokens", "words"),
        [
            ({"weight_bytes": 140 * GIB}, None, "GPU memory.*smaller model"),
            ({"weight_bytes": None}, None, "--weights-gib"),
            ({"gpus": 2}, None, "one GPU"),
            ({}, 1 << 20, "GPU memory.*lower --kv-tokens"),
        ],
    )
    def test_a_refusal_names_its_cure(self, change, kv_tokens, words):
        with pytest.raises(Refusal, match=words):
            derive(dataclasses.replace(LLAMA, **change), H100, DEFAULTS, kv_tokens)

    def test_only_the_checks_engine_always_loads(self):
        caches = CACHES["tcp-slow"], CACHES["tcp-slow"].always_loading()
        timed, checked = (transfer_config(c, GIB, {})["kv_connector_extra_config"] for c in caches)
        assert "always_load" not in timed
        assert checked == timed | {"always_load": True}

    def test_vllms_offloaders_are_given_the_hosts_share(self):
        for name in ("offloading", "simple"):
            options = transfer_config(CACHES[name], 40 * GIB, {})["kv_connector_extra_config"]
            assert options["cpu_bytes_to_use"] == 40 * GIB


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command with scripted children. `faults` changes what a cache's child reports."""
    state = types.SimpleNamespace(events=[], faults={})

    class ScriptedChild:
        def __init__(self, name, *_):
            self._name, self._outbox = name, [LLAMA]
            self._rates = itertools.cycle([30.0, 10.0, 12.5])

        def send(self, order):
            state.events.append((self._name, type(order).__name__))
            if isinstance(order, child.Start) and order.always_load:
                self._name += " with always_load"
            if isinstance(order, child.Start):
                self._outbox = [child.Ready(BLOCK, [], 0.1)]
            elif isinstance(order, child.Sample):
                self._outbox = [gil.Profile(200, 3, {"a.py: hook": 50}, {"b.py: copy": 50})]
            elif isinstance(order, child.MeasureLink):
                self._outbox = [Rates(0.98e9, 0.97e9)]
            else:
                self._outbox = [{"requests_per_s": next(self._rates)}]

        def receive(self, timeout_s):
            message = self._outbox.pop(0)
            state.events.append(event := (self._name, type(message).__name__))
            if isinstance(message := state.faults.get(event, message), BaseException):
                raise message
            return message

        def ask_to_stop(self):
            state.events.append((self._name, "stop"))

        def close(self, wait=False):
            state.events.append((self._name, "close"))

    def run(words, out="out.json"):
        return serving.main([str(tmp_path / out), *words.split()])

    monkeypatch.setattr(coordinator, "ChildProcess", ScriptedChild)
    monkeypatch.setattr(coordinator, "find_gpu", lambda: H100.gpu)
    monkeypatch.setattr(serving, "find_machine", lambda: H100)
    monkeypatch.chdir(tmp_path)
    state.run = run
    return state


class TestTheCommand:
    def test_engines_take_turns_and_nothing_starts_or_stops_while_one_measures(self, bench):
        assert bench.run("--caches none shared simple --rows chats-long --repeats 2") == 0
        events = [" ".join(each) for each in bench.events]
        assert ", ".join(events[3:-3]) == (
            "none Start, shared Start, none Ready, shared Ready, "
            + "none Measure, none dict, shared Measure, shared dict, " * 2
            + "none stop, shared stop, none close, shared close, simple Start, simple Ready, "
            + "simple Measure, simple dict, " * 2
            + "simple stop, simple close"
        )

    def test_the_engines_start_at_once_and_measure_only_when_the_file_is_there(
        self, bench, monkeypatch
    ):
        def sleep(_):
            bench.events.append(("file", "appears"))
            Path("quiet").touch()

        monkeypatch.setattr(coordinator, "time", types.SimpleNamespace(sleep=sleep, monotonic=int))
        assert bench.run("--caches none --rows chats-long --wait-for quiet") == 0
        assert bench.events[2:5] == [("none", "Ready"), ("file", "appears"), ("none", "Measure")]

    def test_the_table_has_each_figures_median_and_range_and_the_setting(self, bench, capsys):
        assert bench.run("--caches none resident --rows chats-* --skip resident:*-long") == 0
        text = Path("out.md").read_text()
        assert text in capsys.readouterr().out
        assert "| Work | No cache | All KV resident |" in text
        assert "7,000 tokens, 12 at once (requests/s) | 12.5 (10.0 to 30.0) |  |" in text
        assert all(each in text for each in ("H100", "vLLM 0.35.0", "llama", "16 GiB", "40 GiB"))

    def test_a_link_is_measured_before_any_row_and_its_rate_is_shown(self, bench):
        assert bench.run("--caches none tcp-slow --rows chats-long") == 0
        assert bench.events[6:8] == [("tcp-slow", "MeasureLink"), ("tcp-slow", "Rates")]
        assert "1 GB/s: 0.98 GB/s up to the server, and 0.97 GB/s" in Path("out.md").read_text()

    def test_only_gpucache_is_sampled_and_only_after_every_timed_row(self, bench, monkeypatch):
        monkeypatch.setattr(gil, "check_py_spy", lambda: None)
        assert bench.run("--caches shared none --rows chats-* no-hits-* --gil chats-short") == 0
        orders = [each for each in bench.events if each[1] in ("Measure", "Sample")]
        assert orders[-2:] == [("none", "Measure"), ("shared", "Sample")]
        assert bench.run("--merge out.json", "merged.json") == 0
        text = Path("merged.md").read_text()
        assert "in 25.0% of the 200 samples" in text
        assert "| `b.py: copy` | 25.0 |" in text

    def test_sampling_without_py_spy_is_refused_before_any_start(self, bench, monkeypatch, capsys):
        monkeypatch.setenv("PATH", "")
        assert (bench.run("--gil chats-short"), bench.events) == (2, [])
        assert "pip install py-spy" in capsys.readouterr().err

    def test_a_control_that_goes_unnoticed_fails_the_run_and_marks_its_column(self, bench, capsys):
        unnoticed = Finding("control", Verdict.EQUAL, expected=Verdict.DIFFERS)
        bench.faults["shared", "Ready"] = child.Ready(BLOCK, [unnoticed], 0.1)
        assert bench.run("--caches none shared --rows chats-long") == 1
        assert f"FAILED: shared: control: {Verdict.EQUAL}" in capsys.readouterr().err
        assert "| No cache | gpucache, shared path (**FAILED**) |" in Path("out.md").read_text()
        assert bench.run("--merge out.json", "merged.json") == 1

    @pytest.mark.parametrize(
        ("cache", "verdicts", "again", "status"),
        [
            ("tcp", [Verdict.NOT_LOADED], Verdict.EQUAL, 0),
            ("tcp", [Verdict.NOT_LOADED], Verdict.DIFFERS, 1),
            ("tcp", [Verdict.NOT_LOADED], Verdict.NOT_LOADED, 1),
            ("tcp", [Verdict.NOT_LOADED, Verdict.DIFFERS], Verdict.EQUAL, 1),
            ("simple", [Verdict.NOT_LOADED], Verdict.EQUAL, 1),
        ],
    )
    def test_a_declined_check_must_pass_in_a_second_engine_with_always_load(
        self, bench, cache, verdicts, again, status
    ):
        def ready(verdicts):
            return child.Ready(
                BLOCK, [Finding("check", each, Verdict.EQUAL) for each in verdicts], 0.1
            )

        bench.faults[cache, "Ready"] = ready(verdicts)
        bench.faults[f"{cache} with always_load", "Ready"] = ready([again])
        assert bench.run(f"--caches {cache} --rows chats-long") == status
        assert (f"{cache} with always_load", "Measure") not in bench.events

    def test_an_engine_that_fails_is_ended_and_the_others_go_on(self, bench, capsys):
        bench.faults["none", "Ready"] = ChildFailed("out of memory")
        assert bench.run("--caches none shared --rows chats-long") == 1
        assert "FAILED: none: out of memory" in capsys.readouterr().err
        assert bench.events.index(("none", "close")) < bench.events.index(("shared", "Measure"))
        assert json.loads(Path("out.json").read_text())["runs"][0]["columns"]["shared"]["repeats"]

    def test_a_run_that_is_cut_keeps_its_figures_and_ends_every_engine(self, bench):
        bench.faults["tcp", "dict"] = KeyboardInterrupt()
        with pytest.raises(KeyboardInterrupt):
            bench.run("--caches none tcp --rows chats-long")
        assert sorted(bench.events[-2:]) == [("none", "close"), ("tcp", "close")]
        assert bench.run("--merge out.json", "merged.json") == 1
        assert "| 30.0 |  |" in Path("merged.md").read_text()

    def test_runs_merge_into_one_table_only_if_their_sizes_agree(self, bench, monkeypatch, capsys):
        bench.run("--caches none --rows chats-long", "a.json")
        other = dataclasses.replace(H100, boot_id="another")
        monkeypatch.setattr(serving, "find_machine", lambda: other)
        bench.run("--caches tcp --rows chats-long", "b.json")
        bench.run("--caches tcp --rows chats-long --kv-tokens 65536", "c.json")
        assert bench.run("--merge a.json b.json") == 0
        text = Path("out.md").read_text()
        assert "| No cache (run 1) | gpucache, TCP (run 2) |" in text
        assert "different machines" in text
        assert bench.run("--merge a.json c.json") == 2
        assert "differ in their sizes" in capsys.readouterr().err

    def test_rows_that_are_too_long_for_the_sizes_are_named(self, bench):
        assert bench.run("--caches none --kv-tokens 16384") == 0
        assert "at most 12,288 tokens: first-token-32k, long-decodes." in Path("out.md").read_text()

    def test_earlier_results_are_never_overwritten_by_a_run(self, bench):
        Path("out.json").write_text("earlier")
        assert bench.run("--caches none") == 2
        assert Path("out.json").read_text() == "earlier"


@pytest.mark.skipif(importlib.util.find_spec("vllm") is not None, reason="vLLM is installed")
def test_a_real_child_without_vllm_says_so(tmp_path, capsys):
    assert serving.main([str(tmp_path / "out.json"), "--caches", "none"]) == 2
    assert "No module named 'vllm'" in capsys.readouterr().err


@pytest.mark.parametrize("cache", ["shared", "tcp", "tcp-slow"])
def test_a_real_servers_traffic_is_counted_at_once_and_only_once(cache):
    contract, keys = contract_of(), [bytes([n]) * 32 for n in range(3)]
    sizes = dataclasses.replace(Sizes.of(LLAMA, 2048, GIB), host_bytes=8 << 20)
    with contextlib.closing(Server(CACHES[cache], sizes)) as server:
        server.await_memory()
        with gpucache.connect(**server.options[0], **CACHES[cache].options, timeout=60) as client:
            client.cache(contract).put(keys, [bytes(contract.block_bytes)] * 3)
            client.cache(contract).get(keys[:2])
        assert server.take_traffic() == Traffic(3 * contract.block_bytes, 2, 0)
        assert server.take_traffic() == Traffic(0, 0, 0)
        if cache == "tcp-slow":
            carried = server.link.take_carried()
            assert carried.up_bytes > 3 * contract.block_bytes
            assert carried.down_bytes > 2 * contract.block_bytes


def test_lmcache_is_not_measured_without_its_kernels(monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("class version: cuda = '13.0'")
    (tmp_path / "lmcache.py").write_text("raise ImportError('undefined symbol: c10')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"kernels do not load .*undefined symbol: c10"):
        LmcacheServer(GIB)


class TestTheGil:
    def test_a_sample_is_ours_if_any_of_its_frames_is_in_the_package(self):
        ours = Path(gpucache.__file__).parent
        lines = [
            f"step (/vllm/core.py);hook ({ours}/a.py);copy ({ours}/b/c.py);pack (/lib/x.py) 3\n",
            f"step (/vllm/core.py);hook ({ours}/a.py) 4\n",
            f"step (/vllm/core.py);count ({ours}-checkout/benchmarks/worker.py) 10\n",
            " 1\n",
        ]
        frames = {"a.py: hook": 4, "b/c.py: copy": 3}
        assert gil.parse(lines, 2) == gil.Profile(18, 2, {"a.py: hook": 7}, frames)

    @pytest.mark.skipif(not shutil.which("py-spy"), reason="py-spy is not on PATH")
    def test_py_spy_finds_gpucache_in_a_process_that_does_little_else(self):
        program = "from gpucache.base.sizes import parse_size as p\nprint()\nwhile 1: p('1GiB')"
        command = [sys.executable, "-uc", program]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as busy:
            try:
                busy.stdout.readline()
                profile = asyncio.run(gil.sample(busy.pid, lambda: asyncio.sleep(1)))
            finally:
                busy.kill()
        assert next(iter(profile.by_entry)) == "base/sizes.py: parse_size"
        assert profile.our_samples > profile.samples / 2


class TestTheLink:
    def test_pieces_cross_one_after_another_and_idle_time_is_not_saved_up(self):
        pace = Pace(1000)
        first, second, later = [pace.book(500, now) for now in (10, 10, 60)]
        assert [first, second, later] == pytest.approx([10.5, 11, 60.5], abs=0.003)
        assert pace.carried_bytes == 1500

    def test_a_shaped_link_gives_no_more_than_its_rate_and_its_probe_is_not_counted(self):
        with contextlib.closing(Link(server_port=0, bytes_per_s=1e8)) as link:
            rates = link.measure(16 << 20)
            assert max(rates.up_bytes_per_s, rates.down_bytes_per_s) < 1.02e8
            assert link.take_carried() == Carried(0, 0)

    def test_the_end_of_a_stream_crosses_and_the_answer_still_comes_back(self):
        with contextlib.ExitStack() as stack:
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            link = stack.enter_context(contextlib.closing(Link(listener.getsockname()[1], 1e9)))
            near = stack.enter_context(socket.create_connection(link.address.split(":")))
            near.sendall(b"question")
            near.shutdown(socket.SHUT_WR)
            with listener.accept()[0] as far:
                assert far.recv(100, socket.MSG_WAITALL) == b"question"
                far.sendall(b"answer")
            assert near.recv(100, socket.MSG_WAITALL) == b"answer"
            assert link.take_carried() == Carried(8, 6)
