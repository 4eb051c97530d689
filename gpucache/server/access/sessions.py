"""Applies a change of access to the clients that are already connected. No I/O. Trio thread."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from gpucache.errors import Fault
from gpucache.security.acl import AclEntry, Permission
from gpucache.security.hot_security import HotSecurity
from gpucache.security.revocations import Revocation
from gpucache.store.memory_store import MemoryStore
from gpucache.store.types import Holder, SegmentId

# These leave a client holding a lease or a mapping. The others matter only during a request.
_LASTING = frozenset({Permission.READ, Permission.WRITE, Permission.MAP})
_FEW = 64

HangUp = Callable[[], None]


@dataclass(slots=True)
class _Client:
    """A client is remembered after its connections close, while it has a mapping or a lease."""

    identity: str
    key: str  # of its latest certificate
    connections: dict[HangUp, str] = field(default_factory=dict)  # the value is each one's key


@dataclass(slots=True)
class Disconnected:
    """What one identity lost in a change of access."""

    clients: int = 0
    segments: int = 0


class Sessions:
    """Each client's identity, ACL entry and mapped segments. Only the trio thread calls it.

    A client that loses access is cut off, and every segment whose FD its identity was given is
    retired, since an FD cannot be taken back. No call fails.
    """

    def __init__(self, store: MemoryStore, security: HotSecurity) -> None:
        self._store = store
        self._security = security
        self._terms: dict[str, AclEntry] = {}  # by identity, as of the last `enforce` or Hello
        self._clients: dict[Holder, _Client] = {}
        self._prune_at = _FEW
        # Whoever was handed an FD may have kept it, whatever it has said since.
        self._handed: dict[str, set[SegmentId]] = defaultdict(set)
        self._enforced: set[Revocation] = set()

    def enter(self, holder: Holder, entry: AclEntry, key: str, hang_up: HangUp) -> None:
        if len(self._clients) >= self._prune_at:
            self._prune()
        self._terms[entry.identity] = entry
        client = self._clients.setdefault(holder, _Client(entry.identity, key))
        client.key = client.connections[hang_up] = key

    def leave(self, holder: Holder, hang_up: HangUp) -> None:
        if client := self._clients.get(holder):
            client.connections.pop(hang_up, None)

    def handed_over(self, holder: Holder, segment: SegmentId) -> None:
        handed = self._handed[self._clients[holder].identity]
        handed.add(segment)
        if len(handed) % _FEW == 0:
            handed -= {each for each in handed if self._store.room.find(each) is None}

    def enforce(self, now: float) -> dict[str, Disconnected]:
        """Call it when HotSecurity has changed. Returns what each identity lost."""
        self._prune()
        revoked = set(self._security.revocations.revoked)
        exposed = {each.identity for each in revoked - self._enforced}
        self._enforced = revoked
        narrowed = self._take_new_terms()
        disconnected: dict[str, Disconnected] = defaultdict(Disconnected)
        expelled = {
            holder: client
            for holder, client in self._clients.items()
            if client.identity in narrowed
            or not all(
                self._entry(client.identity, key)
                for key in (client.key, *client.connections.values())
            )
        }
        exposed.update(client.identity for holder, client in expelled.items() if not holder.cut_off)
        for identity in exposed | narrowed:
            for segment_id in self._handed.pop(identity, ()):
                if self._store.room.retire(segment_id, now):
                    disconnected[identity].segments += 1
        for holder, client in expelled.items():
            if client.connections or not holder.cut_off:
                disconnected[client.identity].clients += 1
                self._store.cut_off(holder, now)
                while client.connections:
                    client.connections.popitem()[0]()
        return dict(disconnected)

    def _take_new_terms(self) -> set[str]:
        """Returns the identities whose access has narrowed since they were admitted."""
        narrowed = set()
        for identity, old in list(self._terms.items()):
            new = self._entry(identity)
            if new is None or _is_narrower(new, old):
                narrowed.add(identity)
            self._terms[identity] = new or old
        return narrowed

    def _entry(self, identity: str, key: str = "") -> AclEntry | None:
        try:
            return self._security.identify(identity, key)
        except Fault:
            return None

    def _prune(self) -> None:
        holders = self._store.holders
        self._clients = {h: c for h, c in self._clients.items() if holders.find(h.name) is h}
        self._prune_at = _FEW + 2 * len(self._clients)


def _is_narrower(new: AclEntry, old: AclEntry) -> bool:
    namespaces_lost = "*" not in new.namespaces and not old.namespaces <= new.namespaces
    permissions_lost = _LASTING & (old.permissions - new.permissions)
    return new.tenant != old.tenant or namespaces_lost or bool(permissions_lost)
