"""Turns the config's tenants into the store's quotas. Any thread."""

from gpucache.security.acl import Permission
from gpucache.server.settings import Settings
from gpucache.store.types import Quota


def quotas_of(settings: Settings) -> dict[str, Quota]:
    return {
        name: Quota(
            most_bytes=own.memory,
            guaranteed_bytes=own.guaranteed_memory,
            leased_bytes=own.leased_memory,
            quarantined_bytes=own.quarantined_memory,
            kept_bytes=own.kept_memory,
            ttl_ms=round(1000 * (own.ttl_seconds or 0)),
        )
        for name, own in settings.tenants.items()
    }


def writers_of(settings: Settings) -> set[str]:
    """The tenants that can store blocks."""
    return {entry.tenant for entry in settings.acl if Permission.WRITE in entry.permissions}
