"""Keeps a snapshot under one key of etcd, through its HTTP gateway. Any thread."""

import base64
import contextlib
import ssl
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from gpucache.base import text_files
from gpucache.errors import ConfigError, Unavailable
from gpucache.membership.directory import ShardDirectory
from gpucache.membership.url_options import parse_options
from gpucache.transport.addresses import Address

_MAX_ENDPOINTS = 9
_TIMEOUT_S = 2.0  # This bounds connecting to one endpoint, and each read of its answer.
_WATCH_S = 60.0  # A watch that is silent for this long may be dead, and is started again.
_REWATCH_PAUSE_S = 1.0
_MAX_PASSWORD_BYTES = 4096
_FORM = (
    "write etcd://HOST:PORT[,HOST:PORT]/KEY, for TLS ?cacert=FILE[&cert=FILE&key=FILE], and for a "
    "login user=NAME&password_file=FILE"
)

T = TypeVar("T")


class EtcdDirectory(ShardDirectory):
    """The `ShardDirectory` of an `etcd://` URL. Any thread may call.

    Each call makes its own connection, so that threads and forked children share none. It tries the
    endpoints in turn, starting with the last one that answered, and raises `Unavailable` if all
    fail. While it is followed, one more thread keeps a watch on the key. With a user, calls share
    one token until etcd refuses it, since a login costs etcd far more than a read.
    """

    _poll_s = 15.0

    def __init__(self, url: str) -> None:
        place, _, query = url.removeprefix("etcd://").partition("?")
        hosts, _, key = place.partition("/")
        if "@" in hosts:
            raise ConfigError(f"an etcd URL takes no password; {_FORM}")
        if not key or not url.isprintable() or hosts.count(",") >= _MAX_ENDPOINTS:
            raise ConfigError(
                f"{url!r:.120} needs a key, and 1 to {_MAX_ENDPOINTS} endpoints; {_FORM}"
            )
        super().__init__(f"etcd://{place}")
        self._endpoints = [Address.parse(each) for each in hosts.split(",")]
        self._preferred = 0
        self._key = f"/{urllib.parse.unquote(key)}".encode()
        self._options = _checked_options(query)
        self._token: str | None = None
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
            # A watch with a stale token would stay open and silent, so a read renews it first.
            self._logged_in(client, self._value)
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
                with (
                    contextlib.suppress(Unavailable, *self._failures),
                    self._client(self._preferred) as client,
                ):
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
                    answer = self._logged_in(client, call)
            except self._failures as error:
                why = _reason(error)
            else:
                self._preferred = number
                return answer
        raise Unavailable(f"cannot use {self.location}: {why}; check etcd and the URL")

    def _logged_in(self, client: Any, call: Callable[[Any], T]) -> T:
        """Make the call, with a new token if there is none or etcd refuses the present one."""
        if "user" not in self._options:
            return call(client)
        if "Authorization" in client.session.headers:
            try:
                return call(client)
            except self._failures as error:
                # etcd's releases differ in how they refuse a token, but each gives an answer.
                if error.__context__ is not None:
                    raise
            del client.session.headers["Authorization"]
        password = _read_password(self._options["password_file"])
        login = {"name": self._options["user"], "password": password}
        token = client.post(client.get_url("/auth/authenticate"), json=login)["token"]
        client.session.headers["Authorization"] = self._token = token
        return call(client)

    @contextlib.contextmanager
    def _client(self, number: int) -> Iterator[Any]:
        endpoint, options = self._endpoints[number], self._options
        client = self._new_client(
            endpoint.host,
            endpoint.port,
            protocol="https" if "cacert" in options else "http",
            ca_cert=options.get("cacert"),
            cert_cert=options.get("cert"),
            cert_key=options.get("key", options.get("cert")),
            timeout=_TIMEOUT_S,
            api_path="/v3/",
        )
        client.session.trust_env = False  # The environment must not add a proxy or another CA.
        if token := self._token:
            client.session.headers["Authorization"] = token
        with client.session:
            yield client


def _checked_options(query: str) -> dict[str, str]:
    files = ("cacert", "cert", "key", "password_file")
    options = parse_options(query, "etcd", _FORM, files=files, words=["user"])
    if ("cert" in options and "cacert" not in options) or (
        "key" in options and "cert" not in options
    ):
        raise ConfigError(f"TLS with etcd needs cacert, and a key needs its cert; {_FORM}")
    if ("user" in options) != ("password_file" in options):
        raise ConfigError(f"a login to etcd needs both user and password_file; {_FORM}")
    return options


def _read_password(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_PASSWORD_BYTES + 1)
        return text_files.decode(data, _MAX_PASSWORD_BYTES).rstrip("\n")
    except (OSError, ConfigError) as error:
        raise Unavailable(f"cannot read etcd's password from {path}: {_reason(error)}") from None


def _reason(error: BaseException) -> str:
    """Describe the innermost cause, since the outer exceptions print objects' memory addresses."""
    answered = getattr(error, "detail_text", None) if error.__context__ is None else None
    while error.__context__ is not None:
        error = error.__context__
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({getattr(error, 'verify_message', None) or error.reason})"
    return str(answered or getattr(error, "strerror", None) or error).strip()[:200]
