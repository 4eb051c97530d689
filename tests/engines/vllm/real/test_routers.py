"""vllm-router and Dynamo's indexer, in front of two nodes that each have an engine and a member."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import types
import urllib.request

import pytest
import tiny_model
import yaml
from api_server import ApiServer, free_port
from engine import BLOCK, prompt

from gpucache.engines.vllm import EngineKeys
from tests.support.manual import snippets
from tests.support.members import Members
from tests.support.servers import eventually

PYTHON = os.environ.get("ROUTERS_PYTHON")
IS_APART = [name for _, name in socket.if_nameindex() if name != "lo"] == []
HOSTS = {  # the engines' names in each place of the manual that sets a router up
    "docs/vllm.md#routers": ("a", "b"),
    "docs/kubernetes.md#from-nothing-to-a-fleet": ("vllm-0.vllm", "vllm-1.vllm"),
}
SYSTEM = prompt("system", 2 * BLOCK)

pytestmark = [
    pytest.mark.release,
    pytest.mark.skipif(not (PYTHON and IS_APART), reason="scripts/ci/router_tests.sh runs it"),
]


def manuals_flags(place):
    """The arguments that a page gives to an engine and to the router."""
    if "kubernetes" in place:
        engine, objects = (yaml.safe_load(each.text) for each in snippets(place, "yaml")[2:4])
        [router] = objects["items"][-1]["spec"]["template"]["spec"]["containers"]
        return engine, router["command"][1:] + router["args"]
    engine, router = (shlex.split(each.text.replace("\\\n", "")) for each in snippets(place))
    return engine[engine.index("--served-model-name") :], router[1:]


def replaced(words, changes):
    pattern = "|".join(map(re.escape, changes))
    return [re.sub(pattern, lambda found: changes[found[0]], each) for each in words]


def ask(url, body=None):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        text = reply.read()
    return json.loads(text) if text.startswith((b"{", b"[")) else text


@contextlib.contextmanager
def serving(module, *flags):
    def is_up():
        assert process.poll() is None
        with contextlib.suppress(OSError):
            return ask(f"{url}/health") is not None

    url = f"http://127.0.0.1:{(port := free_port())}"
    with subprocess.Popen([PYTHON, "-m", module, "--port", str(port), *flags]) as process:
        try:
            eventually(is_up, within_s=120, pause_s=0.2)
            yield url
        finally:
            process.kill()


def write_chat_model(folder):
    """Its tokenizer reads the word `w7` as the token 7, and a chat as its messages' words."""
    tiny_model.write_model(folder)
    tokenizer = json.loads((path := folder / "tokenizer.json").read_text())
    path.write_text(json.dumps(tokenizer | {"pre_tokenizer": {"type": "WhitespaceSplit"}}))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{m.content}} {% endfor %}")
    return str(folder)


@pytest.fixture(scope="module", params=HOSTS)
def nodes(tmp_path_factory, request):
    home = tmp_path_factory.mktemp("nodes")
    model, keys_file, engines, events = write_chat_model(home / "model"), home / "keys.json", {}, {}
    engine_flags, router_flags = manuals_flags(request.param)
    options = {"always_load": True, "keys_file": str(keys_file)}
    transfer = {"kv_connector": "gpucache", "kv_connector_extra_config": options}
    with Members(home / "fleet") as fleet:
        for name in "ab":
            fleet.start(name, room="64MiB")
        fleet.apply("ab")
        cache = types.SimpleNamespace(address=fleet.location, credentials=fleet.credentials)
        for name, host in zip("ab", HOSTS[request.param], strict=True):
            ports = {f":{each}": f":{free_port()}" for each in (5557, 5558)}
            flags = [*replaced(engine_flags, ports), "--kv-transfer-config", json.dumps(transfer)]
            local = {"GPUCACHE_LOCAL": fleet.servers[name].address}
            engines[name] = fleet.enter_context(ApiServer(model, cache, local, flags))
            addresses = {f"tcp://{host}{k}": f"tcp://127.0.0.1{v}" for k, v in ports.items()}
            events[name] = addresses[f"tcp://{host}:5557"]
            addresses[f"http://{host}:8000"] = engines[name].url
            router_flags = replaced(router_flags, addresses)
        yield types.SimpleNamespace(
            fleet=fleet,
            engines=engines,
            events=events,
            router_flags=router_flags,
            keys_file=keys_file,
        )


@pytest.fixture(scope="module")
def indexer(nodes):
    """Gives the tokens of a prompt that Dynamo's indexer credits to each node's server."""
    workers = ",".join(f"{number}={each}" for number, each in enumerate(nodes.events.values()))
    with serving("dynamo.indexer", "--block-size", str(BLOCK), "--workers", workers) as url:

        def credit(tokens):
            found = ask(f"{url}/query", {"token_ids": tokens, "model_name": "default"})["instances"]
            return {name: found.get(str(n), {}).get("cpu", 0) for n, name in enumerate("ab")}

        def hears(name):
            """A subscriber misses what is published before it has connected."""
            chat(nodes.engines[name].url, tokens := prompt(os.urandom(8), BLOCK + 1))
            return credit(tokens)[name]

        for name in "ab":
            eventually(lambda name=name: hears(name), pause_s=0.2)
        yield credit


def chat(url, *turns, **fields):
    """Returns how many of the prompt's tokens were cached."""
    messages = [{"role": "user", "content": " ".join(f"w{n}" for n in each)} for each in turns]
    body = {"model": "chat", "messages": messages, "max_tokens": 1, **fields}
    usage = ask(f"{url}/v1/chat/completions", body)["usage"]
    assert usage["prompt_tokens"] == sum(map(len, turns))
    return (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)


def empty_engines(nodes):
    """Leaves the blocks in the servers alone. vLLM tells of a reset with its next step."""
    for engine in nodes.engines.values():
        eventually(lambda engine=engine: engine.post("/reset_prefix_cache")["success"])
        chat(engine.url, [100])


def test_dynamos_indexer_follows_stores_resets_fetches_and_a_restart(nodes, indexer):
    tokens, whole = prompt("indexed", 6 * BLOCK + 5), 6 * BLOCK
    chat(nodes.engines["a"].url, tokens)
    empty_engines(nodes)
    eventually(lambda: indexer(tokens) == {"a": whole, "b": 0})
    assert chat(nodes.engines["b"].url, tokens) == whole
    empty_engines(nodes)
    eventually(lambda: indexer(tokens) == {"a": whole, "b": whole})
    nodes.fleet.kill("a")
    eventually(lambda: indexer(tokens) == {"a": 0, "b": whole})
    nodes.fleet.restart("a", room="64MiB")
    nodes.fleet.await_tables("ab")

    def is_back():
        """The engine's clients may not have reconnected by the first request."""
        credit = indexer(tokens)
        chat(nodes.engines["a"].url, tokens)
        empty_engines(nodes)
        return credit == {"a": whole, "b": whole}

    eventually(is_back, pause_s=1)


def test_a_callers_controls_and_the_engines_keys_work_through_the_api(nodes):
    engine, keys = nodes.engines["a"], EngineKeys.read(nodes.keys_file)
    unsaved, salted = prompt("unsaved"), prompt("salted")
    chat(engine.url, unsaved, kv_transfer_params={"gpucache": {"save": False, "keep": True}})
    chat(engine.url, salted, cache_salt="ann")
    with nodes.fleet.connect() as client:
        cache = client.cache(keys.contracts[0])
        eventually(lambda: cache.lookup(keys.keys(salted, "ann")) == len(salted) // BLOCK)
        assert cache.lookup(keys.keys(unsaved)) == 0
        assert client.erase("ann")
        assert cache.lookup(keys.keys(salted, "ann")) == 0
    assert engine.metric("vllm:gpucache_ignored_controls_total") == 1


def test_vllm_router_sends_a_chats_next_turn_to_the_node_whose_server_has_it(nodes, indexer):
    homes = list("abbaaabbbaababbaabab")

    def prompt_tokens():
        return {name: e.metric("vllm:prompt_tokens_total") for name, e in nodes.engines.items()}

    def route(url, *turns):
        before, cached = prompt_tokens(), chat(url, *turns)
        [name] = eventually(lambda: [n for n, now in prompt_tokens().items() if now > before[n]])
        return name, cached

    def next_turns(url, *, save):
        firsts = [prompt(f"chat {n} {save}", 6 * BLOCK + 5) for n in range(len(homes))]
        for first, name in zip(firsts, homes, strict=True):
            controls = {"gpucache": {"save": save}}
            chat(nodes.engines[name].url, SYSTEM, first, kv_transfer_params=controls)
        empty_engines(nodes)
        told = zip(firsts, homes, strict=True) if save else ()
        for first, name in told:
            eventually(lambda first=first, name=name: indexer(SYSTEM + first)[name] == 8 * BLOCK)
        return [route(url, SYSTEM, first, prompt("next", 20)) for first in firsts]

    flags = *nodes.router_flags, "--prometheus-port", str(free_port())
    with serving("vllm_router.launch_router", *flags) as url:
        # As a control, vLLM's own events do not lead there once its cache is empty.
        assert [name for name, _ in next_turns(url, save=False)] != homes
        assert next_turns(url, save=True) == [(name, 8 * BLOCK) for name in homes]
