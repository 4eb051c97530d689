import pytest

from gpucache.errors import Cause, Fault
from gpucache.server.requests.tickets import MAX_TICKETS_PER_OWNER, Tickets

TICKET_TTL_S = 10


def cause_of(call, *args):
    with pytest.raises(Fault) as raised:
        call(*args)
    return raised.value.cause


def test_a_ticket_gives_its_own_grant_once():
    tickets = Tickets(TICKET_TTL_S)
    first, second = (tickets.issue("owner", grant, 0) for grant in "ab")
    assert [tickets.redeem(second, 1), tickets.redeem(first, 1)] == ["b", "a"]
    assert cause_of(tickets.redeem, first, 1) is Cause.DENIED


def test_an_unknown_or_expired_ticket_is_denied():
    tickets = Tickets(TICKET_TTL_S)
    old, young = tickets.issue("owner", "a", 0), tickets.issue("owner", "b", 1)
    for ticket in (old, b"", young[:-1], bytes(len(young))):
        assert cause_of(tickets.redeem, ticket, TICKET_TTL_S) is Cause.DENIED
    assert tickets.redeem(young, TICKET_TTL_S) == "b"


def test_unused_tickets_are_bounded_for_each_owner_until_they_are_used_or_expire():
    tickets = Tickets(TICKET_TTL_S)
    issued = {tickets.issue("greedy", None, 0) for _ in range(MAX_TICKETS_PER_OWNER)}
    assert cause_of(tickets.issue, "greedy", None, 0) is Cause.BUSY
    assert tickets.redeem(tickets.issue("other", "a", 0), 0) == "a"
    tickets.redeem(issued.pop(), 0)
    tickets.issue("greedy", None, 0)
    assert cause_of(tickets.issue, "greedy", None, 0) is Cause.BUSY
    assert tickets.redeem(tickets.issue("greedy", "b", TICKET_TTL_S), TICKET_TTL_S) == "b"
