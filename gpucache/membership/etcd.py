"""Keeps a snapshot under one key of etcd, through its HTTP gateway. Any thread."""

import base64
import contextlib
import os
import ssl
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gpucache.errors import ConfigError, Unavailable
from gpucache.membership.directory import ShardDirectory
from gpucache.transport.addresses import Address

_MAX_ENDPOINTS = 9
_TIMEOUT_S = 2.0  # This bounds connecting to one endpoint, and each read of its answer.
_WATCH_S = 60.0  # A watch that is silent for this long may be dead, and is started again.
_REWATCH_PAUSE_S = 1.0
_TLS_OPTIONS = ("cacert", "cert", "key")
_FORM = "write etcd://HOST:PORT[,HOST:PORT]/KEY, and for TLS ?cacert=FILE[&cert=FILE&key=FILE]"

T = TypeVar("T")


class EtcdDirectory(ShardDirectory):
    """The `ShardDirectory` of an `etcd://` URL. Any thread may call.

    Each call makes its own connection, so that threads and forked children share none. It tries the
    endpoints in turn, starting with the last one that answered, and raises `Unavailable` if all
    fail. While it is followed, one more thread keeps a watch on the key.
    """

    _poll_s = 15.0

    def __init__(self, url: str) -> None:
        place, _, query = url.removeprefix("etcd://").partition("?")
        hosts, _, key = place.partition("/")
        if "@" in hosts:
            raise ConfigError("an etcd URL takes no password; give a client certificate instead")
        if not key or not url.isprintable() or hosts.count(",") >= _MAX_ENDPOINTS:
            raise ConfigError(
                f"{url!r:.120} needs a key, and 1 to {_MAX_ENDPOINTS} endpoints; {_FORM}"
            )
        super().__init__(f"etcd://{place}")
        self._endpoints = [Address.parse(each) for each in hosts.split(",")]
        self._preferred = 0
        self._key = f"/{urllib.parse.unquote(key)}".encode()
        self._files = _tls_files(query)
        try:
            import etcd3gw.client
            import etcd3gw.exceptions
        except ImportError:
            raise ConfigError("an etcd:// URL needs: pip install 'gpucache[etcd]'") from None
        self._new_client = etcd3gw.Etcd3Client
        self._failures = (etcd3gw.exceptions.Etcd3Exception, OSError, ValueError)

    def _load(self) -> bytes | None:
        return self._ask(self._value)

    def _swap(self, is_expected: Callable[[bytes | None], bool], text: bytes) -> bool:
        def swap(client: Any) -> bool:
            if not is_expected(old := self._value(client)):
                return False
            if old is None:
                return bool(client.create(self._key, text))
            return bool(client.replace(self._key, old, text))

        return self._ask(swap)

    @contextlib.contextmanager
    def _watching(self, on_change: Callable[[], None]) -> Iterator[None]:
        stopped, streams = threading.Event(), list[Any]()

        def watch(client: Any) -> None:
            # etcd3gw's own watch has no timeout, and its thread keeps Python from exiting.
            request = {"create_request": {"key": base64.b64encode(self._key).decode()}}
            with client.session.post(
                client.get_url("/watch"), json=request, stream=True, timeout=(_TIMEOUT_S, _WATCH_S)
            ) as response:
                streams[:] = [response.raw]
                response.raise_for_status()
                events = response.iter_content(None)
                # The first event only confirms the watch. The read that it causes finds any
                # change that came before the watch began.
                while not stopped.is_set() and next(events, None) is not None:
                    on_change()

        def keep_watching() -> None:
            while not stopped.is_set():
                with contextlib.suppress(*self._failures), self._client(self._preferred) as client:
                    watch(client)
                on_change()  # The read finds an endpoint that answers, or reports that none does.
                stopped.wait(_REWATCH_PAUSE_S)

        threading.Thread(target=keep_watching, name="gpucache-watch", daemon=True).start()
        try:
            yield
        finally:
            stopped.set()
            # An older urllib3 has no `shutdown`, and the watch then ends at its timeout.
            for stream in streams:
                with contextlib.suppress(AttributeError, RuntimeError, *self._failures):
                    stream.shutdown()

    def _value(self, client: Any) -> bytes | None:
        return next(iter(client.get(self._key)), None)

    def _ask(self, call: Callable[[Any], T]) -> T:
        first, count = self._preferred, len(self._endpoints)
        for number in [*range(first, count), *range(first)]:
            try:
                with self._client(number) as client:
                    answer = call(client)
            except self._failures as error:
                why = _reason(error)
            else:
                self._preferred = number
                return answer
        raise Unavailable(f"cannot use {self.location}: {why}; check etcd and the URL")

    @contextlib.contextmanager
    def _client(self, number: int) -> Iterator[Any]:
        endpoint, files = self._endpoints[number], self._files
        client = self._new_client(
            endpoint.host,
            endpoint.port,
            protocol="https" if files else "http",
            ca_cert=files.get("cacert"),
            cert_cert=files.get("cert"),
            cert_key=files.get("key", files.get("cert")),
            timeout=_TIMEOUT_S,
            api_path="/v3/",
        )
        client.session.trust_env = False  # The environment must not add a proxy or another CA.
        with client.session:
            yield client


def _tls_files(query: str) -> dict[str, str]:
    pairs = (each.partition("=") for each in query.split("&") if each)
    files = {name: os.path.expanduser(urllib.parse.unquote(path)) for name, _, path in pairs}
    for name, path in files.items():
        if name not in _TLS_OPTIONS:
            raise ConfigError(f"an etcd URL has no option {name!r:.40}; {_FORM}")
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            raise ConfigError(f"cannot read etcd's {name}, {path!r:.200}; check that path")
    if (files and "cacert" not in files) or ("key" in files and "cert" not in files):
        raise ConfigError(f"TLS with etcd needs cacert, and a key needs its cert; {_FORM}")
    return {name: os.path.abspath(path) for name, path in files.items()}


def _reason(error: BaseException) -> str:
    """Describe the innermost cause, since the outer exceptions print objects' memory addresses."""
    answered = getattr(error, "detail_text", None) if error.__context__ is None else None
    while error.__context__ is not None:
        error = error.__context__
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({getattr(error, 'verify_message', None) or error.reason})"
    return str(answered or getattr(error, "strerror", None) or error).strip()[:200]
