"""Real vLLM with one KV cache or another: first tokens, chats, and the cost when nothing hits.

    python benchmarks/serving.py OUT.json [--model NAME] [--caches NAME ...] [--rows PATTERN ...]
    python benchmarks/serving.py OUT.json --shape small --rows long-decodes
    python benchmarks/serving.py OUT.json --merge FIRST.json SECOND.json

Run it in an environment that has vLLM and gpucache. Without --model it serves random weights in
Llama-3-8B's shape, and downloads nothing. OUT.json and the tables in OUT.md are rewritten after
every figure, so a run that is cut short keeps what it has measured. vLLM's logs go to OUT.log.

The exit status is 1 if an answer after a load differs from that of vLLM's own cache, if no load
took place, if an altered block went unnoticed, or if an engine failed. It is 2 for a refusal.
"""

import argparse
import fnmatch
import json
import signal
import sys
from pathlib import Path

from serving_parts import gil, results, tables
from serving_parts.caches import CACHES
from serving_parts.coordinator import Coordinator, Request
from serving_parts.machine import find_machine
from serving_parts.model import SHAPES, ModelChoice
from serving_parts.rows import ROWS
from serving_parts.sizes import GIB, Refusal


def main(argv: list[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        if options.merge:
            runs = [run for path in options.merge for run in results.read(path)]
            results.check_comparable(runs)
            _save(options.out, runs)
        else:
            runs = [_measure(options)]
    except Refusal as why:
        print(f"serving.py: {why}", file=sys.stderr)
        return 2
    print(tables.render(runs))
    failures = [text for run in runs for text in run.failures()]
    for text in failures:
        print(f"serving.py: FAILED: {text}", file=sys.stderr)
    return 1 if failures else 0


def _measure(options: argparse.Namespace) -> results.Run:
    if options.out.exists():
        raise Refusal(f"{options.out} exists; name another file, and join the two with --merge")
    row_names = _matching(options.rows)
    sampled_rows = _matching(options.gil)
    if unmeasured := [row for row in sampled_rows if row not in row_names]:
        raise Refusal(f"--gil names {unmeasured[0]}, so --rows must name it too")
    if sampled_rows:
        gil.check_py_spy()
    skipped = [(cache, _matching([pattern])) for cache, pattern in options.skip]
    request = Request(
        model=ModelChoice(
            options.model, SHAPES[options.shape], options.random_weights, options.engine_args
        ),
        rows_by_cache={
            cache: [
                row
                for row in row_names
                if not any(cache == name and row in rows for name, rows in skipped)
            ]
            for cache in options.caches
        },
        sampled_rows=sampled_rows,
        repeats=options.repeats,
        kv_tokens=options.kv_tokens,
        weight_bytes=options.weights_gib and int(options.weights_gib * GIB),
        side_by_side=options.side_by_side,
        timeout_s=options.timeout,
        wait_for=options.wait_for,
    )
    options.out.parent.mkdir(parents=True, exist_ok=True)
    coordinator = Coordinator(
        request,
        find_machine(),
        log_path=options.out.with_suffix(".log"),
        save=lambda run: _save(options.out, [run]),
    )
    return coordinator.run()


def _save(out: Path, runs: list[results.Run]) -> None:
    results.write(out, runs)
    out.with_suffix(".md").write_text(tables.render(runs))


def _matching(patterns: list[str]) -> list[str]:
    for pattern in patterns:
        if not fnmatch.filter(ROWS, pattern):
            raise Refusal(f"no row matches {pattern!r}; the rows are {', '.join(ROWS)}")
    return [name for name in ROWS if any(fnmatch.fnmatch(name, each) for each in patterns)]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("out", type=_json_path, metavar="OUT.json")
    add("--merge", nargs="+", type=Path, metavar="FILE", help="join results instead of measuring")
    model = parser.add_mutually_exclusive_group().add_argument
    model("--model", metavar="NAME", help="a hub name or a directory, as for `vllm serve`")
    model("--shape", choices=SHAPES, default="8b", help="of a random model (default: 8b)")
    add("--random-weights", action="store_true", help="take only the shape of --model")
    add(
        "--caches",
        nargs="+",
        choices=CACHES,
        default=[name for name, cache in CACHES.items() if cache.is_default],
        metavar="NAME",
        help=f"of {', '.join(CACHES)}",
    )
    add("--rows", nargs="+", default=["*"], metavar="PATTERN", help=f"of {', '.join(ROWS)}")
    add(
        "--skip",
        nargs="+",
        type=_cache_and_pattern,
        default=[],
        metavar="CACHE:PATTERN",
        help="leave rows out for one cache, as in 'resident:no-hits-*'",
    )
    add(
        "--gil",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help="after the timed rows, run these again under py-spy for gpucache's share of the GIL",
    )
    add("--repeats", type=_positive, default=3, metavar="N", help="of each row (default: 3)")
    add(
        "--kv-tokens",
        type=_positive,
        metavar="N",
        help="the room of vLLM's own cache, from which all other sizes follow "
        "(default: 128K, or 1152K for the small shape, or as many as fit this machine)",
    )
    add("--weights-gib", type=_positive, metavar="N", help="where the estimate fails or is wrong")
    add(
        "--side-by-side",
        type=_positive,
        default=2,
        metavar="N",
        help="the most engines that start together; they measure in turn (default: 2)",
    )
    add(
        "--timeout",
        type=_positive,
        default=1800,
        metavar="SECONDS",
        help="an engine that reports nothing for this long has failed (default: 1800)",
    )
    add(
        "--wait-for",
        type=Path,
        metavar="FILE",
        help="start the engines beside other work, and measure nothing until FILE exists",
    )
    add(
        "--engine-args",
        type=_json_object,
        default={},
        metavar="JSON",
        help="more of vLLM's engine arguments, for every cache",
    )
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _json_path(text: str) -> Path:
    if not text.endswith(".json"):
        raise argparse.ArgumentTypeError(f"{text!r} does not end in .json")
    return Path(text)


def _json_object(text: str) -> dict[str, object]:
    try:
        return json.loads(text) | {}
    except (ValueError, TypeError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a JSON object") from None


def _cache_and_pattern(text: str) -> tuple[str, str]:
    cache, _, pattern = text.partition(":")
    if cache not in CACHES or not pattern:
        raise argparse.ArgumentTypeError(f"{text!r} is not a cache's name, a colon and a row's")
    return cache, pattern


if __name__ == "__main__":
    # The engines are stopped on the way out, which a signal's default action would skip.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    sys.exit(main())
