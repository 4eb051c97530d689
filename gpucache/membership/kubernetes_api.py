"""Reaches a Kubernetes API server, through lightkube. Any thread."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import httpx2
import lightkube
import yaml
from lightkube.core.resource import NamespacedResource

from gpucache.errors import Unavailable

_TIMEOUT_S = 5.0  # This bounds connecting, and each read of an answer.
_NOT_FOUND, _CONFLICT = 404, 409

R = TypeVar("R", bound=NamespacedResource)


@dataclass(frozen=True, slots=True)
class KubernetesApi:
    """One namespace of a cluster. Any thread may call, in a forked child too.

    Without `kubeconfig` the cluster is that of `KUBECONFIG`, or else the one that this process runs
    in, or else that of `~/.kube/config`.
    """

    namespace: str
    kubeconfig: str | None = None
    context: str | None = None

    @contextlib.contextmanager
    def client(self) -> Iterator[lightkube.Client]:
        """Yield a new client. A call that fails inside the block raises `Unavailable`.

        The credentials are read each time, since a pod's token is replaced every hour.
        """
        timeout = httpx2.Timeout(_TIMEOUT_S)
        # The proxy that an engine's environment names for downloads does not reach the API.
        with (
            explained(),
            lightkube.Client(self._config(), self.namespace, timeout, trust_env=False) as client,
        ):
            yield client

    def _config(self) -> lightkube.SingleConfig:
        path = self.kubeconfig or os.environ.get("KUBECONFIG")
        try:
            if not path and "KUBERNETES_SERVICE_HOST" in os.environ:
                whole = lightkube.KubeConfig.from_service_account()
            else:
                whole = lightkube.KubeConfig.from_file(path := path or "~/.kube/config")
            config = whole.get(self.context)
        except (yaml.YAMLError, AttributeError, LookupError, TypeError, ValueError):
            config = None  # The parser's message could quote a token.
        if config is None or config.user is None:
            raise Unavailable(f"{path} is not a kubeconfig with a cluster and a user; give another")
        return config


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turn the failure of a client's call into `Unavailable`."""
    try:
        yield
    except (httpx2.HTTPError, lightkube.ConfigError, OSError, ValueError) as error:
        raise Unavailable(
            f"cannot use the Kubernetes API: {error!s:.400}; check the cluster's address, and "
            "this account's role"
        ) from None


def find(
    client: lightkube.Client, kind: type[R], name: str, namespace: str | None = None
) -> R | None:
    """Return the object, or None if there is none of that name."""
    try:
        return client.get(kind, name, namespace=namespace)
    except lightkube.ApiError as error:
        if error.status.code != _NOT_FOUND:
            raise
        return None


def store(client: lightkube.Client, item: NamespacedResource, *, is_new: bool) -> bool:
    """Create an object, or replace the version that was read. False says that another was first."""
    try:
        client.create(item) if is_new else client.replace(item)
    except lightkube.ApiError as error:
        if error.status.code != _CONFLICT:
            raise
        return False
    return True
