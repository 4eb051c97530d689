"""Runs a fleet, S3 and 16 clients through faults, and judges them. See docs/testing.md."""

import argparse
import logging
import os
import random
import resource
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
from campaign_parts import judges
from campaign_parts.faults import KINDS, Injector
from campaign_parts.processes import Stuck
from campaign_parts.records import TIMEOUT_S, Evidence
from campaign_parts.rig import Rig

ROOT = Path(__file__).resolve().parents[2]
# Pools and buffers are allocated during the first round, so growth shows only from the second.
_MIN_ROUNDS = 2
_FAULT_EVERY_S = 2.0
_FAULTS_AT_ONCE = 2
# A brief fault ends within a client's timeout. A usual one outlasts that timeout and a lease. A
# long one also outlasts the 10 s after which a shard closes a stalled connection.
_BRIEF_S, _USUAL_S, _LONG_S = 0.5, 3.5, 12.0
_FINDINGS_SHOWN = 20

log = logging.getLogger("campaign")


def play_round(rig: Rig, evidence: Evidence, seed: int, number: int) -> None:
    """Injects every kind of fault once, shuffled and overlapping, and then checks for leaks."""
    rng = random.Random(f"{seed} round {number}")

    def inject(kind: str, duration_s: float) -> None:
        log.info("round %d: %s begins", number, kind)
        KINDS[kind](Injector(rig, f"{seed} {number} {kind}", duration_s))
        log.info("round %d: %s is over", number, kind)
        evidence.faults[kind] += 1

    rig.work()
    with ThreadPoolExecutor(_FAULTS_AT_ONCE) as pool:
        injections = []
        for kind in rng.sample(list(KINDS), len(KINDS)):
            time.sleep(_FAULT_EVERY_S * rng.uniform(0.5, 1.5))
            varied_s = rng.choices((_BRIEF_S, _USUAL_S, _LONG_S), (3, 6, 1))[0]
            injections.append(
                pool.submit(inject, kind, varied_s if number > _MIN_ROUNDS else _USUAL_S)
            )
        for each in injections:
            each.result()
    rig.rest()
    for name, footprints in evidence.footprints.items():
        log.info("round %d: %s rests with %s", number, name, footprints[-1])


def play(evidence: Evidence, seed: int, minutes: float, output: Path) -> None:
    """Plays rounds until the time is up or one of them fails. A round is never cut short."""
    with Rig(seed, output, evidence) as rig:
        try:
            rig.start()
            ends_at, rounds = time.monotonic() + 60 * minutes, 0
            while time.monotonic() < ends_at or rounds < _rounds_needed(evidence):
                rounds += 1
                play_round(rig, evidence, seed, rounds)
                if any(judges.failures(evidence)):
                    break
            rig.finish()
        except Stuck as stuck:
            evidence.errors.append(str(stuck))
    # An error in a background thread, or one that a shard survives, shows only in a log.
    for process in rig.processes:
        if process.log.exists() and b"Traceback (most" in process.log.read_bytes():
            evidence.errors.append(f"{process.log.name} has a traceback")


def _rounds_needed(evidence: Evidence) -> int:
    """Allows more rounds while a kind of hit is missing, since a busy machine may need them."""
    return _MIN_ROUNDS * (3 if any(judges.vacuous(evidence, KINDS)) else 1)


def summary(evidence: Evidence, took_s: float, cpu_s: float) -> list[str]:
    counts, slow = evidence.counts, judges.slow_calls(evidence).values()
    calls = sum(count for name, count in counts.items() if name.endswith("_calls"))
    hits = sum(counts[f"{call}_hit_blocks"] for call in ("get", "get_into", "load"))
    causes = {name[6:]: n for name, n in counts.most_common() if name.startswith("fault_")}
    lines = [
        f"{took_s / 60:.1f} minutes on {cpu_s / took_s:.2f} cores: "
        f"{evidence.faults.total()} faults of {len(evidence.faults)} kinds",
        f"{calls:,} calls; {hits:,} of {counts['asked_blocks']:,} blocks hit, at least "
        f"{counts['cold_hit_blocks']:,} from S3 and {counts['fetched_blocks']:,} fetched; "
        f"{counts['checked_bytes'] / 2**30:.1f} GiB checked",
        f"members read {counts['rdma_bytes'] >> 20:,} MiB through NIXL "
        f"({', '.join(sorted(evidence.transports))}) and "
        f"{counts['peer_lane_bytes'] >> 20:,} MiB by lanes",
        f"fell short: {', '.join(f'{count:,} {cause}' for cause, count in causes.items())}",
        f"{counts['packed_blocks']:,} blocks were packed and {counts['overflowed_blocks']:,} did "
        f"not fit; {counts['damaged_blocks']:,} failed their checksums",
        f"memory was seen in quarantine {counts['quarantines_seen']} times",
        f"{len(slow):,} calls reached the timeout of {TIMEOUT_S} s; "
        f"the longest took {max(slow, default=0):.3f} s",
    ]
    for name in ("shard-0", "client-0", "client-1"):
        if footprints := evidence.footprints.get(name):
            early, late = judges.growth(footprints)
            lines.append(
                f"{name}: FDs {early.fds} to {late.fds}, threads {early.threads} to {late.threads},"
                f" memory {early.memory_bytes / 2**20:.1f} to {late.memory_bytes / 2**20:.1f} MiB"
            )
    return lines


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="default: 30")
    parser.add_argument("--seed", type=int, default=1, help="default: 1")
    parser.add_argument("--output", type=Path, required=True, metavar="DIR", help="new or empty")
    parser.add_argument("--card", action="store_true", help="NIXL uses it, and not UCX's TCP")
    options = parser.parse_args()
    output: Path = options.output.absolute()
    if not 0 < options.minutes <= 24 * 60:
        parser.error("--minutes must be above 0, and at most a day's")
    if not shutil.which("minio"):
        parser.error("no minio on PATH: install conda-forge's minio-server")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        parser.error(f"{output} is in use; give a new or empty directory")
    output.mkdir(parents=True, exist_ok=True)
    logging.basicConfig(filename=output / "campaign.log", format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    # SIGTERM unwinds the stack as Ctrl-C does, so that no child process is left behind.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not options.card:
        os.environ.update(UCX_TLS="tcp", UCX_NET_DEVICES="lo")
    sys.path.append(str(ROOT))  # The rig imports the tests' S3 server from there.

    evidence, began = Evidence(), time.monotonic()
    try:
        play(evidence, options.seed, options.minutes, output)
    except KeyboardInterrupt:
        evidence.errors.append("the campaign was interrupted")
    took_s = time.monotonic() - began
    usage = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    cpu_s = sum(each.ru_utime + each.ru_stime for each in usage)

    findings = [*judges.failures(evidence), *judges.not_flat(evidence)]
    findings += judges.vacuous(evidence, KINDS)
    result = {"seed": options.seed, "took_s": took_s, "cpu_s": cpu_s, "findings": findings}
    text = msgspec.json.encode(result | {"evidence": evidence})
    (output / "result.json").write_bytes(msgspec.json.format(text))
    verdict = f"FAILED with {len(findings)} findings" if findings else "passed"
    print(*summary(evidence, took_s, cpu_s), *findings[:_FINDINGS_SHOWN], sep="\n")
    print(f"{verdict}; seed {options.seed}; logs and result.json are in {output}")
    return 1 if findings else 0


if __name__ == "__main__":
    raise SystemExit(main())
