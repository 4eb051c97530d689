import contextlib

import on_cpu  # noqa: F401  (It must come before any import of SGLang.)
import pytest

from gpucache.testing import EmbeddedServer


@pytest.fixture(autouse=True)
def _no_outside_server(monkeypatch, tmp_path):
    for name in ("GPUCACHE_ADDRESS", "GPUCACHE_CREDENTIALS", "GPUCACHE_SOCKET"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GPUCACHE_STATE_DIR", str(tmp_path / "default-state"))


@pytest.fixture(autouse=True)
def context():
    """SGLang's settings for this process."""
    from sglang.srt.runtime_context import get_context

    with get_context().override_server_args():
        yield get_context()


@pytest.fixture
def start_server():
    with contextlib.ExitStack() as servers:
        yield lambda **options: servers.enter_context(EmbeddedServer("64MiB", **options))


@pytest.fixture(scope="session")
def server():
    with EmbeddedServer("256MiB") as running:
        yield running


@pytest.fixture
def options(server, request):
    """The extra config as a user writes it. The revision keeps each test's blocks apart."""
    return {
        "backend_name": "gpucache",
        "module_path": "gpucache.engines.sglang",
        "class_name": "GpucacheStorage",
        "interface_v1": 1,
        "revision": request.node.name,
        "address": server.address,
        "credentials": str(server.credentials),
        "timeout": 60,
    }


@pytest.fixture
def attach(options):
    """A backend from SGLang's factory, with `pool` registered as its controller would."""
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig
    from sglang.srt.mem_cache.storage import StorageBackendFactory

    def make(pool, extra=(), **changes):
        fields = {
            **dict.fromkeys(["tp_rank", "pp_rank", "attn_cp_rank"], 0),
            **dict.fromkeys(["tp_size", "pp_size", "attn_cp_size"], 1),
            "is_mla_model": hasattr(pool, "kv_lora_rank"),
            "enable_storage_metrics": False,
            "is_page_first_layout": pool.layout == "page_first",
            "model_name": "org/model-dtype_bfloat16",
            "extra_config": options | dict(extra),
        }
        config = HiCacheStorageConfig(**fields | changes)
        backend = StorageBackendFactory.create_backend("dynamic", config, pool)
        backends.callback(backend.close)
        backend.register_mem_pool_host(pool)
        return backend

    with contextlib.ExitStack() as backends:
        yield make


@pytest.fixture(scope="session")
def engine_options(server):
    return {
        "backend_name": "gpucache",
        "module_path": "gpucache.engines.sglang",
        "class_name": "GpucacheStorage",
        "interface_v1": 1,
        "prefetch_threshold": 16,
        "address": server.address,
        "credentials": str(server.credentials),
        "timeout": 60,
        "hicache_storage_pass_prefix_keys": True,
    }


@pytest.fixture(scope="session")
def start_engine(engine_options, tmp_path_factory):
    """Starts SGLang's whole server. A test that uses it must replace the fixture `context`."""
    from engines import Engine

    def start(model, *flags, attached=True, **options):
        log_path = tmp_path_factory.mktemp("engine") / "log"
        return Engine(model, engine_options | options if attached else None, log_path, *flags)

    return start
