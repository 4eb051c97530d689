"""When a member fetches what a lookup has found."""

import pytest

from gpucache.security.hot_security import HotSecurity
from gpucache.server.peers import prefetches
from gpucache.server.peers.bars import Bars
from gpucache.server.peers.fetches import Fetches, FetchingGet
from tests.store.rig import GIB, MIB, Rig, contract, keys

BLOCK = 2 * MIB
CHAT_BLOCKS = 438  # 7,000 tokens of an 8B model


class Node:
    def __init__(self):
        self.rig, self.started = Rig(40 * GIB), []
        self.fetches = Fetches(self.rig.store, Bars(), self.started.append, None, lambda: None)
        self.prefetches = prefetches.Prefetches(self.rig.store, self.fetches, HotSecurity([], {}))
        self.prefetches.register("t", contract(BLOCK))

    def look_up(self, chat, blocks=CHAT_BLOCKS):
        self.prefetches.request("t", [contract(BLOCK)], keys(chat, blocks), 0)

    def finish_all(self, now=0):
        for fetch in self.started[-len(self.fetches) :]:
            self.fetches.finish(fetch, None)
        self.prefetches.step(now)

    def chats_started(self):
        return [next(n for n in range(2000) if keys(n, 1) == e.keys[:32]) for e in self.started]


@pytest.fixture
def node():
    return Node()


def test_hits_that_an_engine_declines_do_not_share_the_link_with_those_that_it_takes(node):
    for chat in range(12):
        node.look_up(chat)
    chain = keys(7, CHAT_BLOCKS)
    get = FetchingGet(node.fetches, node.rig.pin(chain, BLOCK), chain, in_parts=True)
    assert not get.advance(0, may_wait=True)
    assert node.chats_started() == [0, 7]
    node.rig.put(keys(1, CHAT_BLOCKS), BLOCK)  # It was computed meanwhile.
    node.finish_all()
    assert node.chats_started() == [0, 7, 2]
    node.finish_all(now=prefetches.WAIT_S)
    assert not node.fetches


def test_small_lookups_leave_threads_for_gets_and_only_the_newest_wait(node):
    for chat in range(prefetches.MAX_WAITING + 14):
        node.look_up(chat, blocks=1)
    assert node.chats_started() == [0, 1, 2, 3]
    node.finish_all()
    assert node.chats_started()[4:] == [14, 15, 16, 17]
