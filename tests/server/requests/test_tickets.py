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


def test_an_owner_with_too_many_unused_tickets_loses_its_own_oldest():
    tickets = Tickets(TICKET_TTL_S)
    others = tickets.issue("other", "a", 0)
    oldest, *kept = [tickets.issue("greedy", n, 0) for n in range(MAX_TICKETS_PER_OWNER + 1)]
    assert cause_of(tickets.redeem, oldest, 0) is Cause.DENIED
    assert [tickets.redeem(each, 0) for each in kept] == list(range(1, MAX_TICKETS_PER_OWNER + 1))
    assert tickets.redeem(others, 0) == "a"
