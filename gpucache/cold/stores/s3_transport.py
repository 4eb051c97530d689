"""Sends the requests that boto3 has signed, over this package's connections. Worker threads.

boto3 has no total deadline and gives no access to its connections, but a handler of its
`before-send` event may send a request in its place. That handler bypasses boto3's HTTP session, so
it applies the proxy, the CA bundle and the keep-alive settings itself, by boto3's rules. It uses
only what botocore and urllib3 document.
"""

import functools
import os
import socket
import ssl
import urllib.parse
import urllib.request
from typing import Any

import botocore.session
import certifi
import urllib3
from botocore.awsrequest import AWSPreparedRequest, AWSResponse

from gpucache.cold.stores.s3_connections import CONNECTION_CLASSES, current_call

_KEPT_CONNECTIONS = 64
_KEEPALIVE_OPTIONS = {
    "tcp_keepalive_idle": socket.TCP_KEEPIDLE,
    "tcp_keepalive_interval": socket.TCP_KEEPINTVL,
    "tcp_keepalive_count": socket.TCP_KEEPCNT,
}


class Transport:
    """The connection pools of one S3 client. Any number of threads may send at once.

    A connection on which a request failed, or whose response was not read to the end, is closed
    and never used again.
    """

    def __init__(self, session: botocore.session.Session, endpoint_url: str) -> None:
        self._endpoint_url = endpoint_url
        self._pool_options = {
            "maxsize": _KEPT_CONNECTIONS,
            "socket_options": _socket_options(session),
            **_tls_options(session, endpoint_url),
        }

    def send(self, request: AWSPreparedRequest, **_: object) -> AWSResponse:
        """Handle `before-send`, inside `call_until`. A failure is a ConnectionError."""
        try:
            pool = self._pools.connection_from_url(request.url)
            pool.ConnectionCls = CONNECTION_CLASSES[pool.scheme]
            raw = pool.urlopen(
                request.method,
                self._target(request.url),
                request.body,  # type: ignore[arg-type]
                {name: value for name, value in request.headers.items() if name != "Expect"},
                retries=False,
                redirect=False,
                assert_same_host=False,
                timeout=None,  # The call has a deadline, and a timeout costs a poll for each read.
                preload_content=False,
                decode_content=False,
            )
            current_call().release_connection = raw.release_conn
            return AWSResponse(request.url, raw.status, raw.headers, raw)  # type: ignore[arg-type]
        except Exception as error:
            raise ConnectionError(error) from error

    @functools.cached_property
    def _pools(self) -> urllib3.PoolManager:
        """They are made on first use, so that a malformed proxy does not stop the server."""
        endpoint = urllib.parse.urlsplit(self._endpoint_url)
        proxy = urllib.request.getproxies().get(endpoint.scheme)
        if not proxy or urllib.request.proxy_bypass(endpoint.netloc):
            return urllib3.PoolManager(**self._pool_options)
        url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy.lstrip('/')}")
        login = url.auth and urllib.parse.unquote(url.auth)
        headers = urllib3.make_headers(proxy_basic_auth=login)
        return urllib3.ProxyManager(url.url, proxy_headers=headers, **self._pool_options)

    def _target(self, url: str) -> str:
        """A proxy that forwards plain HTTP needs the whole URL, and a server only its path."""
        parts = urllib.parse.urlsplit(url)
        if self._pools.proxy and parts.scheme == "http":
            return url
        return urllib.parse.urlunsplit(("", "", parts.path or "/", parts.query, ""))


def _tls_options(session: botocore.session.Session, endpoint_url: str) -> dict[str, Any]:
    if urllib.parse.urlsplit(endpoint_url).scheme != "https":
        return {"cert_reqs": "CERT_NONE"}  # boto3 verifies a TLS proxy only for a TLS endpoint.
    bundle = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    # urllib3's defaults refuse some certificates that boto3 accepts: one that names its host only
    # in its common name, and from Python 3.13 one that strays from RFC 5280.
    context = urllib3.util.create_urllib3_context()
    context.hostname_checks_common_name = True
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return {
        "cert_reqs": "CERT_REQUIRED",
        "ca_certs": bundle or certifi.where(),
        "ssl_context": context,
    }


def _socket_options(session: botocore.session.Session) -> list[tuple[int, int, int]]:
    options = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)]
    keepalive = session.get_config_variable("tcp_keepalive")
    if keepalive is None:  # Older releases of botocore read it only from the config file.
        keepalive = str(session.get_scoped_config().get("tcp_keepalive")).lower() == "true"
    if keepalive:
        options.append((socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1))
        for name, option in _KEEPALIVE_OPTIONS.items():
            if value := session.get_config_variable(name):
                options.append((socket.IPPROTO_TCP, option, int(value)))
    return options
