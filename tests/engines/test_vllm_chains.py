"""What a router is told is always a tree of the prefixes that are held."""

import random

from gpucache.engines.vllm.routers.chains import Chains


def test_a_router_that_applies_each_change_in_order_knows_exactly_the_held_prefixes():
    """A key here is the path to its block, so its parent's is one byte shorter."""
    draw, chains, held, router, known = random.Random(0), Chains(), set(), set(), set()

    def apply(changes):
        for run, before, now in changes:
            for key in reversed(run.keys[now:before]):
                assert not any(each[:-1] == key for each in router)
                router.remove(key)
            for key in run.keys[before:now]:
                assert key not in router and (len(key) == 1 or key[:-1] in router)
                router.add(key)

    for _ in range(600):
        path = bytes(draw.choices(b"ab", k=draw.randint(1, 7)))
        keys = [path[: end + 1] for end in range(len(path))]
        if chains.count_known(keys) < len(keys):
            chains.add(keys, None)
        else:
            chains.use(path)
        known.update(keys)
        while len(chains) > 40:
            run = chains.forget_oldest()
            apply([(run, run.told, 0)])
            known.difference_update(run.keys)
        changes = {key: draw.random() < 0.8 for key in sorted(known) if draw.random() < 0.3}
        held = {key for key in known if changes.get(key, key in held)}
        apply(chains.update(changes))
        if draw.random() < 0.1:
            router.clear()
            apply(chains.retell())
        assert router == {k for k in held if all(k[: n + 1] in held for n in range(len(k)))}
