"""Turns the config's [tenants.NAME] tables into the store's quotas. Any thread."""

from gpucache.server.settings import Settings
from gpucache.store.tenants import Quota


def quotas_of(settings: Settings) -> dict[str, Quota]:
    return {
        name: Quota(own.memory, own.guaranteed_memory, own.leased_memory, own.quarantined_memory)
        for name, own in settings.tenants.items()
    }
