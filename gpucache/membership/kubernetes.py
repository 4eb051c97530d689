"""Keeps a snapshot in a ConfigMap. Any thread."""

import re
from collections.abc import Callable

from lightkube.models.meta_v1 import ObjectMeta
from lightkube.resources.core_v1 import ConfigMap

from gpucache.errors import ConfigError
from gpucache.membership.directory import ShardDirectory
from gpucache.membership.kubernetes_api import KubernetesApi, find, store
from gpucache.membership.url_options import parse_options

_KEY = "fleet.toml"
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_URL = re.compile(rf"kubernetes://({_LABEL})/({_LABEL})(?:\?(.*))?")
_FORM = "write kubernetes://NAMESPACE/NAME, and if need be ?kubeconfig=FILE&context=NAME"


class KubernetesDirectory(ShardDirectory):
    """The `ShardDirectory` of a `kubernetes://` URL. Any thread may call.

    The ConfigMap's resource version makes the swap atomic. There is no watch, because the operator
    tells the shards of a new epoch, and a shard tells each client that comes with the old one.
    """

    _poll_s = 15.0

    def __init__(self, url: str) -> None:
        if not (parts := _URL.fullmatch(url)):
            raise ConfigError(
                f"{url!r:.120} needs a namespace and a name, each of up to 63 lowercase letters, "
                f"digits and dashes; {_FORM}"
            )
        namespace, self.name, query = parts.groups("")
        super().__init__(f"kubernetes://{namespace}/{self.name}")
        options = parse_options(query, "Kubernetes", _FORM, files=["kubeconfig"], words=["context"])
        self.api = KubernetesApi(namespace, **options)

    def _load(self) -> bytes | None:
        with self.api.client() as client:
            return _text_of(find(client, ConfigMap, self.name))

    def _swap(self, is_expected: Callable[[bytes | None], bool], text: bytes) -> bool:
        with self.api.client() as client:
            if not is_expected(_text_of(old := find(client, ConfigMap, self.name))):
                return False
            new = old or ConfigMap(metadata=ObjectMeta(name=self.name))
            new.data = (new.data or {}) | {_KEY: text.decode()}
            return store(client, new, is_new=old is None)


def _text_of(found: ConfigMap | None) -> bytes | None:
    text = (found.data or {}).get(_KEY) if found else None
    return None if text is None else text.encode()
