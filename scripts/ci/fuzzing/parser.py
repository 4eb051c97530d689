"""A parser, as the fuzzer sees it."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fuzzing import mutations


@dataclass(frozen=True, slots=True)
class Parser:
    name: str
    parse: Callable[[bytes], object]
    refusal: type[Exception]  # the one error that it documents
    values: Sequence[Any]  # valid inputs, as plain values
    encode: Callable[[Any], bytes] = bytes
    weight: int = 10  # its share of the inputs; less where one takes long
    texts: Sequence[bytes] = ()  # more valid inputs, in forms that `encode` does not write
    wrap: Callable[[random.Random, bytes], bytes] | None = None  # what may happen to one afterwards

    @property
    def samples(self) -> list[bytes]:
        return [*map(self.encode, self.values), *self.texts]

    def generate(self, chance: random.Random) -> bytes:
        """Odd values in a sound encoding get past the syntax; odd bytes test the syntax."""
        value, way = chance.choice(self.values), chance.random()
        if isinstance(value, bytes) or way < 0.4:
            is_text = self.texts and chance.random() < 0.5
            data = chance.choice(self.texts) if is_text else self.encode(value)
            data = mutations.of_bytes(chance, data)
        elif way < 0.41:
            data = mutations.deepened(chance, self.encode(value))
        else:
            data = self.encode(mutations.of_value(chance, value))
        return self.wrap(chance, data) if self.wrap else data
