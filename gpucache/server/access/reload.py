"""Keeps who may do what up to date while the server runs: files that change, and SIGHUP.

Files are read by a worker thread, and what they say takes effect in one step on the trio thread.
"""

import dataclasses
import functools
import ssl
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import trio

from gpucache.security.hot_security import HotSecurity
from gpucache.security.revocations import Revocations
from gpucache.security.state_directory import State
from gpucache.server.access.audit import Audit
from gpucache.server.access.identity import ServerIdentity
from gpucache.server.access.sessions import Sessions
from gpucache.server.config_file import ConfigFile
from gpucache.server.error_counts import ErrorCounts, log
from gpucache.server.settings import Settings
from gpucache.server.timings import Timings
from gpucache.transport.wire.status import SecurityStatus

RELOADABLE = ("acl", "tenants", "credentials", "revocations", "audit_log")
_READINGS = {
    "reload": "reloading the config",
    "credentials": "reading the credentials",
    "revocations": "reading the revocations",
}

T = TypeVar("T")


class AccessReloader:
    """Applies new credentials, revocations and settings. Only the trio thread calls it.

    A file that cannot be read changes nothing, and the cause is shown in the status. `set_quotas`
    gets reloaded settings first, and may refuse them with an Error.
    """

    def __init__(
        self,
        settings: Settings,
        timings: Timings,
        state: State,
        security: HotSecurity,
        sessions: Sessions,
        errors: ErrorCounts,
        set_quotas: Callable[[Settings], None],
    ) -> None:
        self.audit = Audit(
            state.path / "audit.log", settings.audit_log, errors, timings.audit_window_s
        )
        self._timings = timings
        self._started_with = self._settings = settings
        self._state = state
        self._security = security
        self._sessions = sessions
        self._errors = errors
        self._set_quotas = set_quotas
        self._reading = trio.StrictFIFOLock()
        self._revoke_requests = 0
        self._reloads = 0
        self._troubles: dict[str, str] = {}

    def start(self) -> None:
        """Reads the files for the first time. Call it with the state directory locked."""
        self._identity = ServerIdentity(self._state, self._settings.credentials)
        self.audit.check(self._settings.audit_log)
        self._set_revocations(self._read_revocations(self._settings))

    @property
    def context(self) -> ssl.SSLContext:
        return self._identity.context

    async def keep(self, reloads: AsyncIterator[object], config: ConfigFile) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.audit.keep)
            nursery.start_soon(self._follow_files, config)
            async for _ in reloads:
                async with self._reading:
                    await self._reload(config.load)

    def revoke(self, text: bytes) -> None:
        """Blocks the trio thread until the list is on disk, since the reply promises that."""
        more = Revocations.from_json(text, "the list that was sent")
        self._state.revoke(more, may_wait=False)
        self._revoke_requests += 1
        self._set_revocations(self._security.revocations | more)

    def describe(self) -> SecurityStatus:
        return SecurityStatus(
            certificate_expires=self._identity.expires,
            revocations=len(self._security.revocations.revoked),
            reloads=self._reloads,
            needs_restart=self._needs_restart(),
            trouble=dict(self._troubles),
        )

    async def _follow_files(self, config: ConfigFile) -> None:
        while True:
            await trio.sleep(self._timings.access_poll_s)
            async with self._reading:
                now, settle_s = trio.current_time(), self._timings.config_settle_s
                has_changed = functools.partial(config.has_changed, now, settle_s)
                if await trio.to_thread.run_sync(has_changed, abandon_on_cancel=True):
                    await self._reload(config.load_change)
                else:
                    await self._take_files()

    async def _take_files(self) -> None:
        requests = self._revoke_requests
        read = functools.partial(self._read_revocations, self._settings)
        # A list that was read before a request added to it would undo that request.
        if (
            listed := await self._attempt("revocations", read)
        ) and requests == self._revoke_requests:
            self._set_revocations(listed)
        if await self._attempt("credentials", self._identity.refresh):
            log.info("took new credentials, which last until %s", self._identity.expires)
            self.audit.record("credentials", None, expires=self._identity.expires)

    async def _attempt(self, kind: str, read: Callable[[], T]) -> T | None:
        try:
            outcome = await trio.to_thread.run_sync(read, abandon_on_cancel=True)
        except Exception as error:  # noqa: BLE001 - no file may stop a server that is running
            if self._troubles.get(kind) != str(error):
                self._troubles[kind] = str(error)
                self._errors.counts[kind] += 1
                log.error("%s failed, and what held before stands: %s", _READINGS[kind], error)
            return None
        self._troubles.pop(kind, None)
        return outcome

    async def _reload(self, reread: Callable[[], Settings]) -> None:
        """Applies all the new settings that can change while the server runs, or none of them."""

        def read() -> tuple[Settings, ServerIdentity, Revocations]:
            settings, identity = reread(), self._identity
            self.audit.check(settings.audit_log)
            revocations = self._read_revocations(settings)
            if settings.credentials != self._settings.credentials:
                identity = ServerIdentity(self._state, settings.credentials)
            trio.from_thread.run_sync(self._set_quotas, settings)  # Last, as it takes effect.
            return settings, identity, revocations

        requests = self._revoke_requests
        self._troubles.pop("reload", None)  # so that every reload gets a line in the log
        if (outcome := await self._attempt("reload", read)) is None:
            # The cause is left out: it may quote the file, which may hold a secret.
            self.audit.record("reload", None, applied=False)
        else:
            settings, identity, listed = outcome
            meanwhile = (
                self._security.revocations if requests != self._revoke_requests else Revocations()
            )
            self._adopt(settings, identity, listed | meanwhile)
        await self._take_files()
        self._reloads += 1

    def _adopt(self, settings: Settings, identity: ServerIdentity, listed: Revocations) -> None:
        changed = [name for name in _differences(self._settings, settings) if name in RELOADABLE]
        self._settings, self._identity, self.audit.path = settings, identity, settings.audit_log
        self._security.configure(settings.acl, settings.tenants)
        self._security.set_revocations(listed)
        postponed = self._needs_restart()
        log.info("reloaded the config; changed: %s", ", ".join(changed) or "nothing")
        if postponed:
            log.warning("these settings change only with a restart: %s", ", ".join(postponed))
        self.audit.record("reload", None, applied=True, changed=changed, needs_restart=postponed)
        self._enforce()

    def _needs_restart(self) -> list[str]:
        changed = _differences(self._started_with, self._settings)
        return [name for name in changed if name not in RELOADABLE]

    def _read_revocations(self, settings: Settings) -> Revocations:
        own = Revocations.read(self._state.revocations_file, missing_ok=True)
        return own | Revocations.read(settings.revocations) if settings.revocations else own

    def _set_revocations(self, revocations: Revocations) -> None:
        if revocations != self._security.revocations:
            self._security.set_revocations(revocations)
            self.audit.record("revocations", None, count=len(revocations.revoked))
            self._enforce()

    def _enforce(self) -> None:
        for identity, lost in self._sessions.enforce(trio.current_time()).items():
            self.audit.record("ousted", identity, identity=identity, **dataclasses.asdict(lost))


def _differences(old: Settings, new: Settings) -> list[str]:
    names = (each.name for each in dataclasses.fields(Settings))
    return [name for name in names if getattr(old, name) != getattr(new, name)]
