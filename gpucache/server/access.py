"""Keeps who may do what up to date while the server runs: files that change, and SIGHUP.

Files are read by a worker thread, and what they say takes effect in one step on the trio thread.
"""

import dataclasses
import ssl
from collections.abc import AsyncIterator, Callable
from typing import Any

import trio

from gpucache.errors import Error
from gpucache.server.audit import Audit
from gpucache.server.error_log import ErrorLog, log
from gpucache.server.identity import ServerIdentity
from gpucache.server.registers import Revocations
from gpucache.server.roster import Roster
from gpucache.server.security import HotSecurity
from gpucache.server.settings import Settings
from gpucache.server.state import State

POLL_S = 0.25
RELOADABLE = ("acl", "tenants", "credentials", "revocations", "audit_log")


class Access:
    """`set_quotas` gets reloaded settings first, and may refuse them with an Error."""

    def __init__(
        self,
        settings: Settings,
        state: State,
        security: HotSecurity,
        roster: Roster,
        errors: ErrorLog,
        set_quotas: Callable[[Settings], None],
    ) -> None:
        self.audit = Audit(state.path / "audit.log", settings.audit_log, errors)
        self._started_with = self._settings = settings
        self._state = state
        self._security = security
        self._roster = roster
        self._errors = errors
        self._set_quotas = set_quotas
        self._reading = trio.StrictFIFOLock()
        self._told = 0  # how many revocations have come by request
        self._reloads = 0
        self._troubles: dict[str, str] = {}

    def start(self) -> None:
        """The state directory is locked."""
        self._identity = ServerIdentity(self._state, self._settings.credentials)
        self.audit.check(self._settings.audit_log)
        self._set_revocations(self._read_revocations(self._settings))

    @property
    def context(self) -> ssl.SSLContext:
        return self._identity.context

    async def keep(self, reloads: AsyncIterator[object], reread: Callable[[], Settings]) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.audit.keep)
            nursery.start_soon(self._follow_files)
            async for _ in reloads:
                await self._reload(reread)

    async def _follow_files(self) -> None:
        while True:
            await trio.sleep(POLL_S)
            async with self._reading:
                told = self._told
                renewed, revocations = await trio.to_thread.run_sync(self._look)
            if self._is_good("credentials", renewed) and renewed:
                log.info("took new credentials, which last until %s", self._identity.expires)
                self.audit.record("credentials", None, expires=self._identity.expires)
            # A list that was read before a request added to it would undo that request.
            if self._is_good("revocations", revocations) and told == self._told:
                assert isinstance(revocations, Revocations)
                self._set_revocations(revocations)

    def revoke(self, text: bytes) -> None:
        """An operator's request. It waits for the disk, since its answer promises durability."""
        more = Revocations.from_json(text, "the list that was sent")
        self._told += 1
        self._set_revocations(self._security.revocations | more)
        self._state.revoke(more)

    async def _reload(self, reread: Callable[[], Settings]) -> None:
        """All of the new settings that can change while it runs, or none of them."""

        def read() -> tuple[Settings, ServerIdentity, Revocations]:
            settings = reread()
            self.audit.check(settings.audit_log)
            revocations = self._read_revocations(settings)
            return settings, ServerIdentity(self._state, settings.credentials), revocations

        async with self._reading:
            told = self._told
            try:
                settings, identity, revocations = await trio.to_thread.run_sync(read)
                self._set_quotas(settings)
            except (Error, OSError) as error:
                self._errors.counts["reload"] += 1
                self._troubles["reload"] = str(error)
                log.error("the config was not reloaded, and the old one stands: %s", error)
                # The cause may quote the file, and the file may hold a secret.
                self.audit.record("reload", None, applied=False)
            else:
                if told != self._told:
                    revocations |= self._security.revocations
                self._adopt(settings, identity, revocations)
            self._reloads += 1

    def describe(self) -> dict[str, Any]:
        return {
            "certificate_expires": self._identity.expires,
            "revocations": len(self._security.revocations.revoked),
            "reloads": self._reloads,
            "needs_restart": self._needs_restart(),
            "trouble": dict(self._troubles),
        }

    def _adopt(self, settings: Settings, identity: ServerIdentity, listed: Revocations) -> None:
        changed = [name for name in _differences(self._settings, settings) if name in RELOADABLE]
        self._settings, self._identity, self.audit.path = settings, identity, settings.audit_log
        self._troubles.clear()
        self._security.configure(settings.acl, settings.tenants)
        self._security.set_revocations(listed)
        waiting = self._needs_restart()
        log.info("reloaded the config; changed: %s", ", ".join(changed) or "nothing")
        if waiting:
            log.warning("these settings change only with a restart: %s", ", ".join(waiting))
        self.audit.record("reload", None, applied=True, changed=changed, needs_restart=waiting)
        self._enforce()

    def _needs_restart(self) -> list[str]:
        changed = _differences(self._started_with, self._settings)
        return [name for name in changed if name not in RELOADABLE]

    def _look(self) -> tuple[bool | Error, Revocations | Error]:
        """Trouble with one file must not hold up the other."""
        renewed: bool | Error
        try:
            renewed = self._identity.refresh()
        except Error as error:
            renewed = error
        try:
            return renewed, self._read_revocations(self._settings)
        except Error as error:
            return renewed, error

    def _read_revocations(self, settings: Settings) -> Revocations:
        own = Revocations.read(self._state.revocations_file, missing_ok=True)
        return own | Revocations.read(settings.revocations) if settings.revocations else own

    def _is_good(self, kind: str, outcome: object) -> bool:
        if not isinstance(outcome, Error):
            self._troubles.pop(kind, None)
            return True
        if self._troubles.get(kind) != str(outcome):
            self._troubles[kind] = str(outcome)
            self._errors.note(kind, f"the earlier {kind} stand: {outcome}")
        return False

    def _set_revocations(self, revocations: Revocations) -> None:
        if revocations != self._security.revocations:
            self._security.set_revocations(revocations)
            self.audit.record("revocations", None, count=len(revocations.revoked))
            self._enforce()

    def _enforce(self) -> None:
        for identity, lost in self._roster.enforce(trio.current_time()).items():
            self.audit.record("ousted", identity, identity=identity, **dataclasses.asdict(lost))


def _differences(old: Settings, new: Settings) -> list[str]:
    names = (each.name for each in dataclasses.fields(Settings))
    return [name for name in names if getattr(old, name) != getattr(new, name)]
