"""Each row of model_table.py, in three engines that run one after another.

The first has the connector, and answers all requests of each conversation but the last. The second
has only vLLM's own cache, and answers all of them. The third is the fresh process, which answers
only the last ones. It saves nothing, so that it loads the same blocks every time.
"""

from dataclasses import dataclass, field

import pytest
from altering import zeroed
from engine import Answer, Engine, prompt
from model_table import ROWS, Row
from processes import ON_GPU
from tiny_model import write_eagle

from gpucache.cli.size.layers import layers_of
from gpucache.cli.size.model_config import read_config
from gpucache.testing import EmbeddedServer

FORKS = ["fork", "fork-across-engines"]
CHATS = ["next-turn", "third-turn"]
# A last request has this many tokens after its last whole block. A short convolution reaches no
# further, so with more its state would hardly matter.
TAIL = 2
CONVERSATIONS = ["same-prompt", *FORKS, *CHATS]


@dataclass(slots=True)
class Conversation:
    earlier: list[tuple[list[int], int]] = field(default_factory=list)  # with the answers' lengths
    earlier_answers: list[Answer] = field(default_factory=list)
    last: list[int] = field(default_factory=list)
    saves: dict = field(default_factory=dict)
    own_answers: list[Answer] = field(default_factory=list)  # with vLLM's own cache alone


@dataclass(frozen=True, slots=True)
class Run:
    row: Row
    block_tokens: int
    cache: EmbeddedServer
    conversations: dict[str, Conversation]
    fresh: Engine
    is_float32: bool


def converse(engine, name, block):
    """Sends all requests but the last, which it only makes up."""
    conversation = Conversation()

    def say(send, tokens, new_tokens=4):
        answer = send(tokens, new_tokens)
        conversation.earlier.append((tokens, new_tokens))
        conversation.earlier_answers.append(answer)
        return tokens + answer.tokens

    if name == "same-prompt":
        tokens = prompt(name, 4 * block + TAIL)
        say(engine.generate, tokens)
    elif name in FORKS:
        # With `ask`, only the connector can know that the second request shares a prefix.
        send = engine.generate if name == "fork" else engine.ask
        system = prompt(name, 4 * block + 1)
        for user in ("first", "second"):
            say(send, system + prompt(user, 2 * block + 9))
        tokens = system + prompt("third", TAIL - 1)
    else:
        # Each answer ends one token into a new block.
        tokens = say(engine.ask, prompt(name, 4 * block - 7), 8)
        if name == "third-turn":
            tokens = say(engine.ask, tokens + prompt("second", 2 * block - 8), 8)
        tokens += prompt("last", TAIL - 1)
    conversation.last, conversation.saves = tokens, engine.take_saves()
    return conversation


def keep_every_window_and_state(core):
    """By default vLLM keeps none at an answer's end, where the connector resumes a chat."""
    coordinator = core.scheduler.kv_cache_manager.coordinator
    assert coordinator.retention_interval == 0
    coordinator.retention_interval = None


def speculation(method, model, folder):
    config = {"method": method, "num_speculative_tokens": 2}
    if method == "ngram":
        config |= {"prompt_lookup_min": 1, "prompt_lookup_max": 2}
    elif method == "draft_model":
        config["model"] = str(model)  # Its drafts are accepted, and those of the others rejected.
    elif method == "eagle":
        config["model"] = str(write_eagle(folder))
    return config


def marks(name, row):
    if reason := row.reason_to_skip():
        yield pytest.mark.skip(reason=reason)
    if not row.in_ci:
        yield pytest.mark.release
    yield pytest.mark.xdist_group(name)


@pytest.fixture(
    scope="module",
    params=[pytest.param(row, id=name, marks=list(marks(name, row))) for name, row in ROWS.items()],
)
def run(request, models, tmp_path_factory):
    row = request.param
    model, arguments = models(row.architecture), dict(row.arguments)
    if row.draft:
        folder = tmp_path_factory.mktemp("draft")
        arguments["speculative_config"] = speculation(row.draft, model, folder)
    with EmbeddedServer("256MiB") as cache:
        with Engine(model, cache, **arguments) as first:
            block = first.block_tokens()
            conversations = {name: converse(first, name, block) for name in CONVERSATIONS}
            assert not row.draft or first.metric("vllm:spec_decode_num_draft_tokens")
        with Engine(model, **arguments) as alone:
            for name, each in conversations.items():
                if name == CHATS[0]:
                    alone.in_core(keep_every_window_and_state)
                each.own_answers += [alone.generate(*earlier) for earlier in each.earlier]
                each.own_answers.append(alone.generate(each.last))
        with Engine(model, cache, transfer={"kv_role": "kv_consumer"}, **arguments) as fresh:
            is_float32 = not ON_GPU and "dtype" not in arguments
            yield Run(row, block, cache, conversations, fresh, is_float32)


@pytest.fixture(params=CONVERSATIONS)
def conversation(request, run):
    if request.param in FORKS and not run.row.hits_at_forks:
        pytest.skip("vLLM's own cache does not hit at this model's forks")
    return run.conversations[request.param]


def rounding(run, conversation, got):
    """How far logprobs may be from those of vLLM's own cache.

    They are equal unless a hit of another length made a kernel add in another order. On a GPU,
    each process also chooses its own kernels for recurrent state, and ties in an indexer's scores
    are broken by chance.
    """
    hits = [each.cached_tokens for each in [*conversation.earlier_answers, got]]
    varies = ON_GPU and (run.row.is_recurrent or run.row.has_indexer)
    if hits == [each.cached_tokens for each in conversation.own_answers] and not varies:
        return 0
    return most_rounding(run)


def most_rounding(run):
    if run.is_float32:
        return 1e-4
    return 0.3 if run.row.has_indexer else 0.15  # Rounding can make it attend to another token.


def test_a_fresh_process_hits_and_answers_as_vllms_own_cache_does(run, conversation):
    got, own = run.fresh.ask(conversation.last), conversation.own_answers[-1]
    assert got.loaded_tokens == got.cached_tokens >= own.cached_tokens > 0
    assert got.is_near(own, rounding(run, conversation, got)), (got, own)
    if run.row.draft not in ("eagle", "mtp"):  # With these, vLLM computes more again.
        assert len(conversation.last) - got.loaded_tokens == TAIL


def test_a_prompt_of_whole_blocks_is_loaded_whole_and_answered_as_by_a_decode(run):
    if run.row.is_recurrent or run.row.has_windows or run.row.draft:
        pytest.skip("vLLM cannot step back by one token here")
    chat = run.conversations["next-turn"]  # Its answer's last token follows a whole block.
    got, own = run.fresh.ask(chat.last[:-TAIL], 1), chat.earlier_answers[0]
    assert got.loaded_tokens == len(chat.last) - TAIL
    assert got.is_near(Answer(own.tokens[-1:], own.logprobs[-1:], 0), most_rounding(run))


def test_an_engine_that_loads_and_saves_answers_as_vllms_own_cache_does(run, conversation):
    if ON_GPU and run.row.has_indexer:
        pytest.skip("two runs of this model differ too much, even where nothing is loaded")
    for got, own in zip(conversation.earlier_answers, conversation.own_answers, strict=False):
        assert got.is_near(own, most_rounding(run)), (got, own)


def test_gpucache_size_gives_the_bytes_that_the_engine_stores(run, models):
    if run.row.draft or "kv_cache_dtype" in run.row.arguments:
        pytest.skip("the config does not show these caches")
    dtype = "float32" if run.is_float32 else "bfloat16"
    config = read_config(models(run.row.architecture) / "config.json").changed({"dtype": dtype})
    layers, stored = layers_of(config, dtype), run.conversations["same-prompt"].saves
    block_bytes = sum(e.attention.token_bytes * run.block_tokens for e in layers if e.attention)
    block_bytes += sum(each.recurrence.state_bytes for each in layers if each.recurrence)
    assert block_bytes == sum(contract.block_bytes for contract in stored)


def test_altered_blocks_of_any_cache_group_change_the_answer(run, conversation):
    intact = run.fresh.ask(conversation.last)
    assert intact.loaded_tokens
    for contract, keys in conversation.saves.items():
        # An indexer's cache is in the group of its layer's latents, and is the smaller one.
        sizes = contract.layer_bytes
        layers = [n for n, size in enumerate(sizes) if size < max(sizes)]
        for chosen in [None, layers] if run.row.has_indexer else [None]:
            with zeroed(run.cache, {contract: keys}, chosen):
                got = run.fresh.ask(conversation.last)
            assert got.loaded_tokens == intact.loaded_tokens
            assert got != intact, (contract, chosen)
            # Two answers that part at tokens of nearly equal logprobs count as near.
            if got.tokens == intact.tokens:
                assert not got.is_near(intact, rounding(run, conversation, got)), (contract, chosen)
