"""The checks of this process's limits."""

import resource

from gpucache.base.sizes import Size, format_size
from gpucache.cli.doctor.outcome import Failed
from gpucache.errors import ConfigError
from gpucache.memory.headroom import headroom
from gpucache.server.memory_plan import plan_memory
from gpucache.server.settings import Settings

LEAST_FILES = 4096


def memory(host_bytes: Size | None) -> str:
    """Plans the memory as a server would, so that the two cannot disagree."""
    found = headroom()
    try:
        budget = plan_memory(Settings(host_memory=host_bytes), found)
    except ConfigError as refusal:
        raise Failed(f"{refusal}, or raise the limit") from None
    return (
        f"{format_size(found.size_bytes)} is left by {found.source}; a host tier of "
        f"{format_size(budget.limits['host'])} fits"
    )


def files() -> str:
    """Checks the hard limit, because a server raises its soft limit to that."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < LEAST_FILES:
        raise Failed(
            f"only {hard:,} files may be open; raise `ulimit -Hn`, or LimitNOFILE, to "
            f"{LEAST_FILES:,} or more"
        )
    return f"a server may open {hard:,} files, and an engine {soft:,}"
