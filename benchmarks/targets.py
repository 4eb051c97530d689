"""What each row of measure.py is held to."""

from dataclasses import dataclass
from typing import Any

from gpucache.measuring.rows import OURS

BEST = "the best of fewer"
RATES = ("GB/s", "TFLOP/s", "% of the mean")


@dataclass(frozen=True, slots=True)
class Target:
    """With `beside`, the goal is how many times as good as that; without, a figure of its own."""

    label: str
    row: str
    beside: str | None
    goal: float | None
    ours: str = OURS

    def figures(self, rows: dict[str, Any]) -> tuple[dict[str, float], dict[str, float] | None]:
        figures = rows[self.row]["figures"]
        if self.beside == BEST:
            others = (each for name, each in figures.items() if name != self.ours)
            return figures[self.ours], max(others, key=lambda each: each["median"])
        return figures[self.ours], figures[self.beside] if self.beside else None

    def ratio(self, rows: dict[str, Any]) -> float:
        ours, theirs = self.figures(rows)
        share = ours["median"] / (theirs["median"] if theirs else self.goal)
        return share if rows[self.row]["unit"] in RATES else 1 / share

    def is_met(self, rows: dict[str, Any]) -> bool:
        return self.ratio(rows) >= (self.goal if self.beside else 1)


def _host_tier(size: str, block: str, goal: float) -> list[Target]:
    terms = f"{size} in blocks of {block}"
    works = (f"{way}, {terms}" for way in ("host tier to pages", "pages to host tier"))
    return [Target(work.capitalize()[0] + work[1:], work, "pinned copy", goal) for work in works]


def _both_ways(label: str, row: str, beside: str, goal: float | None) -> list[Target]:
    return [Target(label.format(way), row.format(way), beside, goal) for way in ("get", "put")]


ON_THE_GPU = [
    *_host_tier("4 GiB", "2 MiB", 0.95),
    *_host_tier("1 GiB", "2 MiB", 0.9),
    *_host_tier("4 GiB", "192 KiB", 0.85),
    *(
        Target(work, work, "device copy", goal)
        for work, goal in [
            ("GPU tier to pages, 4 GiB in blocks of 8 MiB", 0.6),
            ("GPU tier to pages, 1 GiB in blocks of 2 MiB", None),
        ]
    ),
    *(
        Target(f"{way.capitalize()}, 1 GiB", f"{way}, beside PegaFlow", f"PegaFlow, {mode}", None)
        for way in ("host tier to pages", "pages to host tier")
        for mode in ("kernel", "direct")
    ),
    Target("Matmuls during a load", "matmuls during a load", "undisturbed", 0.9),
    Target("Matmuls during a save", "matmuls during a save", "undisturbed", 0.9),
    Target("First token, 32K from the host tier", "first token", "prefill", 11, "host tier"),
    Target("First token, 32K from the GPU tier", "first token", "prefill", 15, "GPU tier"),
    Target(
        "The same through the transformers adapter", "first token through the adapter", None, None
    ),
    Target("`load` holds its caller, 512 blocks", "load holds its caller, 512 blocks", None, 200),
    Target("`save` holds its caller, 512 blocks", "save holds its caller, 512 blocks", None, 200),
    Target("8 ranks loading at once", "8 ranks at once", BEST, 0.9),
    Target("The slowest of them", "slowest of 8 ranks", None, 50),
]

OVER_TCP = [
    *_both_ways("Sealed {}", "TCP {}", "plain sockets", 0.65),
    *_both_ways("Sealed {}", "TCP {}", "Valkey", 5),
    *_both_ways("Sealed {}", "TCP {}, beside Mooncake Store", "Mooncake Store", 1),
    *_both_ways("Sealed {}", "TCP {}", "ssl", None),
    *_both_ways("Unsealed {}", "unsealed TCP {}", "plain sockets", 0.8),
    *_both_ways("Sealed {} while the engine runs Python", "busy TCP {}", "idle", 0.45),
    Target("Into GPU pages", "TCP to pages", "TCP get", 0.9),
    Target("64 clients getting at once", "64 clients at once", BEST, 0.9),
    Target("The slowest of them", "slowest of 64 clients", None, 50),
]

WITHOUT_BLOCKS = [
    Target("Lookup of 512 keys", "lookup of 512 keys", "Valkey", 1),
    Target("The same of one key", "lookup of 512 keys", None, None, "one key"),
    Target("The p99 of 512 keys while lanes are full", "lookup p99 with full lanes", None, 2000),
    Target("Keys for 128K tokens in a list", "keys for 128K tokens", None, 10),
    Target("The same in an array", "keys for 128K tokens", None, 10, "from an array"),
    *(
        Target(
            f"Index of 1,000,000: {call}, a block",
            f"index, {call} a block",
            "100,000 blocks",
            1 / 1.3,
        )
        for call in ("put", "lookup", "get")
    ),
    Target("Its memory a block", "index, memory a block", None, 400),
    Target("Its longest pause", "index, longest pause", None, 20),
    Target("From start to a first hit, 64 GiB", "start with 64 GiB", None, 1),
]
