import os
import threading

from gpucache.errors import Cause, Fault
from gpucache.transport.addresses import Address
from gpucache.transport.control import Control
from gpucache.transport.stats import Tally
from gpucache.transport.tls import ClientTls, Credentials


def test_ending_a_connection_never_writes_to_a_closed_fd(server, monkeypatch):
    tls = ClientTls(Credentials.at(server.credentials))
    lost, write, outcomes = threading.Event(), os.eventfd_write, []
    control = Control(Address.parse(server.address), tls, 30, Tally(), lost.set)

    def write_late(fd, value):
        write(fd, value)  # the listener wakes, and sees that the connection is over
        outcomes.append(lost.wait(0.3))
        write(fd, value)

    monkeypatch.setattr(os, "eventfd_write", write_late)
    control.end(Fault(Cause.TIMEOUT, "over"))
    assert outcomes == [False]
    assert lost.wait(30)
