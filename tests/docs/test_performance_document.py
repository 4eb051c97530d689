"""docs/performance.md says what its JSON says, and the benchmark behind it runs."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import fake_gpu
from tests.support.manual import ROOT, text_of

BENCHMARKS = ROOT / "benchmarks"
RESULTS = json.loads(text_of("docs/performance.json"))


@pytest.fixture
def report(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    return pytest.importorskip("report")


@pytest.mark.parametrize("name", ["docs/performance.md", "README.md"])
def test_the_tables_are_those_of_a_full_run_with_no_failure(report, name):
    page = text_of(name)
    assert "<!-- SERVING_" in page
    assert report.page(page, RESULTS) == page
    assert (RESULTS["tiny"], RESULTS["failures"]) == (False, {})


@pytest.mark.parametrize("name", sorted(path.name for path in ROOT.glob("docs/serving*.json")))
def test_the_figures_inside_vllm_are_from_one_machine_and_passed_their_checks(report, name):
    runs = report.serving_results.read(ROOT / "docs" / name)
    assert [text for run in runs for text in run.failures()] == []
    assert len({run.machine.boot_id for run in runs}) == 1


@pytest.mark.parametrize(
    ("unit", "ours", "ratio"), [("GB/s", 9, 0.9), ("GB/s", 20, 2), ("ms", 2, 5), ("ms", 20, 0.5)]
)
def test_more_of_a_rate_is_better_and_less_of_a_time(report, unit, ours, ratio):
    rows = {
        "row": {"unit": unit, "figures": {"gpucache": {"median": ours}, "floor": {"median": 10}}}
    }
    assert report.Comparison("", "row", "floor").ratio(rows) == pytest.approx(ratio)


@pytest.mark.parametrize(
    ("group", "row"),
    [
        ("index", "index, longest pause"),
        pytest.param("pages", "TCP to pages", marks=pytest.mark.release),
    ],
)
def test_a_tiny_run_gives_rows_that_the_page_has(monkeypatch, tmp_path, group, row):
    fake_gpu.install(monkeypatch, tmp_path)
    command = [sys.executable, BENCHMARKS / "measure.py", out := tmp_path / "out.json", "--tiny"]
    subprocess.run([*command, "--only", group], check=True)
    rows = json.loads(out.read_text())["rows"]
    assert {row} <= rows.keys() <= RESULTS["rows"].keys()


@pytest.mark.parametrize("module", ["crowd_profile", "groups.pages"])
def test_a_benchmark_that_runs_only_before_a_release_still_imports(monkeypatch, module):
    monkeypatch.syspath_prepend(BENCHMARKS)
    assert Path(importlib.import_module(module).__file__).is_relative_to(BENCHMARKS)


@pytest.mark.release
@pytest.mark.skipif(
    not Path("/proc/self/schedstat").exists(), reason="this kernel has no schedstat"
)
def test_the_profile_of_crowds_accounts_for_both_ends():
    command = [sys.executable, BENCHMARKS / "crowd_profile.py", "--tiny"]
    lookups, *gets = map(json.loads, subprocess.check_output(command).splitlines())
    assert lookups["took_ms"] >= lookups["p99_ms"] > 0
    assert {"client_waited_ms", "server_waited_ms"} <= lookups.keys()
    assert [each["trio_ms"] > 0 for each in gets] == [True, True]
