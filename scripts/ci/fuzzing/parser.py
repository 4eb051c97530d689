"""The description of one parser, and the generation of its inputs."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fuzzing import mutations


@dataclass(frozen=True, slots=True)
class Parser:
    """A function that must accept any bytes, or refuse them with the exception `refusal`.

    `values` are valid inputs as plain values, which `encode` turns into bytes. `texts` are valid
    inputs in forms that `encode` does not write. `wrap` may change a generated input once more.
    `weight` is the parser's share of all inputs, and is lower for a slow parser.
    """

    name: str
    parse: Callable[[bytes], object]
    refusal: type[Exception]
    values: Sequence[Any]
    encode: Callable[[Any], bytes] = bytes
    weight: int = 10
    texts: Sequence[bytes] = ()
    wrap: Callable[[random.Random, bytes], bytes] | None = None

    @property
    def samples(self) -> list[bytes]:
        return [*map(self.encode, self.values), *self.texts]

    def generate(self, rng: random.Random) -> bytes:
        """Mutates either the bytes, to test the syntax, or a value, to test the later checks."""
        value, way = rng.choice(self.values), rng.random()
        if isinstance(value, bytes) or way < 0.4:
            is_text = self.texts and rng.random() < 0.5
            data = rng.choice(self.texts) if is_text else self.encode(value)
            data = mutations.of_bytes(rng, data)
        elif way < 0.41:
            data = mutations.deeply_nested(rng, self.encode(value))
        else:
            data = self.encode(mutations.of_value(rng, value))
        return self.wrap(rng, data) if self.wrap else data
