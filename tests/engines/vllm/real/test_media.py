"""LLaVA, with prompts of two blocks of text, an image of two blocks, and more text."""

import random
import types

import pytest
from altering import zeroed
from architectures import IMAGE_PIXELS, IMAGE_TOKEN, IMAGE_TOKENS
from engine import BLOCK, Engine, prompt
from PIL import Image

ARGUMENTS = {"limit_mm_per_prompt": {"image": 1}, "mm_encoder_attn_backend": "TORCH_SDPA"}
BEFORE_THE_IMAGE = 2 * BLOCK
WHOLE = BEFORE_THE_IMAGE + IMAGE_TOKENS + BLOCK

pytestmark = pytest.mark.xdist_group("media")


def show(send, text, image, uuid=None):
    """`text` and `image` are seeds, and `send` is a method of an engine."""
    tokens = [*prompt(text, BEFORE_THE_IMAGE + 3), IMAGE_TOKEN, *prompt("question", BLOCK)]
    pixels = random.Random(image).randbytes(3 * IMAGE_PIXELS**2)
    fields = {"multi_modal_data": {"image": Image.frombytes("RGB", (IMAGE_PIXELS,) * 2, pixels)}}
    if uuid:
        fields["multi_modal_uuids"] = {"image": [uuid]}
    return send(tokens, **fields)


def own_answer(engine, *arguments):
    """The answer with vLLM's own cache."""
    show(engine.generate, *arguments)
    answer = show(engine.generate, *arguments)
    assert (answer.cached_tokens, answer.loaded_tokens) == (WHOLE, 0)
    return answer


class TestAFreshProcess:
    @pytest.fixture(scope="class")
    def saved(self, cache, models):
        with Engine(models("llava"), cache, **ARGUMENTS) as first:
            plain, blocks = own_answer(first, "plain", "cat"), first.take_saves()
            named = own_answer(first, "named", "cat", "photo")
            return types.SimpleNamespace(
                plain=plain, blocks=blocks, named=named, named_blocks=first.take_saves()
            )

    @pytest.fixture(scope="class")
    def engine(self, cache, models, saved):
        with Engine(models("llava"), cache, **ARGUMENTS) as second:
            yield second

    def test_the_same_image_hits_and_answers_as_vllms_own_cache_does(self, engine, saved):
        got = show(engine.ask, "plain", "cat")
        assert (got, got.loaded_tokens) == (saved.plain, WHOLE)

    def test_altered_blocks_of_the_image_change_the_answer(self, engine, cache, saved):
        image_blocks = {contract: keys[2:4] for contract, keys in saved.blocks.items()}
        with zeroed(cache, image_blocks):
            got = show(engine.ask, "plain", "cat")
        assert got.loaded_tokens == WHOLE
        assert not got.is_near(saved.plain, 0.01)

    def test_another_image_hits_only_the_text_before_it(self, engine, saved):
        got = show(engine.ask, "plain", "dog")
        assert got.loaded_tokens == BEFORE_THE_IMAGE
        assert not got.is_near(saved.plain, 0.01)

    def test_nothing_is_saved_from_an_image_with_a_callers_uuid_on(self, saved):
        assert [len(keys) * BLOCK for keys in saved.named_blocks.values()] == [BEFORE_THE_IMAGE]

    def test_another_image_under_an_earlier_uuid_hits_only_the_text_before_it(self, engine, saved):
        got = show(engine.ask, "named", "dog", "photo")
        assert got.loaded_tokens == BEFORE_THE_IMAGE
        assert not got.is_near(saved.named, 0.01)


def test_a_callers_uuid_hits_only_in_engines_that_trust_it(start_engine, models):
    trusting = {"options": {"trust_media_uuids": True}, **ARGUMENTS}
    with start_engine(models("llava"), **trusting) as first:
        own = own_answer(first, "trusted", "cat", "photo")
    with start_engine(models("llava"), **trusting) as second:
        got = show(second.generate, "trusted", "cat", "photo")
        assert (got, got.loaded_tokens) == (own, WHOLE)
    wary = start_engine(models("llava"), **ARGUMENTS)
    assert show(wary.generate, "trusted", "dog", "photo").loaded_tokens == BEFORE_THE_IMAGE
