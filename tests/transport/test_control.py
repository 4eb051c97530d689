import os
import signal
import threading

import pytest

from gpucache.errors import Cause, Fault
from gpucache.transport.addresses import Address
from gpucache.transport.control.connection import Control
from gpucache.transport.control.tls import ClientTls, Credentials
from gpucache.transport.stats import StatsRecorder
from gpucache.transport.wire import messages
from tests.support.module_server import module_server
from tests.support.servers import freeze

server = module_server("4MiB")


def test_ending_a_connection_never_writes_to_a_closed_fd(server, monkeypatch):
    tls = ClientTls(Credentials.at(server.credentials))
    lost, write, outcomes = threading.Event(), os.eventfd_write, []
    control = Control(Address.parse(server.address), tls, 30, StatsRecorder(), lost.set)

    def write_late(fd, value):
        write(fd, value)  # The listener wakes, and sees that the connection is over.
        outcomes.append(lost.wait(0.1))
        write(fd, value)

    monkeypatch.setattr(os, "eventfd_write", write_late)
    control.end(Fault(Cause.TIMEOUT, "over"))
    assert outcomes == [False]
    assert lost.wait(30)


@pytest.fixture
def control(server):
    tls = ClientTls(Credentials.at(server.credentials))
    control = Control(Address.parse(server.address), tls, 30, StatsRecorder(), lambda: None)
    control.ask(messages.Hello(os.urandom(16)), messages.Welcome).result(30)
    yield control
    os.kill(server.pid, signal.SIGCONT)
    control.close()
    control.join()


def ask_while_stopped(server, control):
    freeze(server)
    return control.ask(messages.ReadSnapshot(), messages.Published)


def continue_once_a_caller_reads(server, control, monkeypatch):
    """The listener would read an answer that came any sooner."""
    read_until = control._read_until

    def continue_and_read(*arguments):
        os.kill(server.pid, signal.SIGCONT)
        read_until(*arguments)

    monkeypatch.setattr(control, "_read_until", continue_and_read)


@pytest.mark.parametrize("spin", [False, True])
def test_a_caller_reads_its_own_answer(server, control, monkeypatch, spin):
    monkeypatch.setattr("gpucache.transport.control.connection._INLINE_READ_S", 30)
    answer, readers = ask_while_stopped(server, control), []
    answer.add_done_callback(lambda _: readers.append(threading.current_thread()))
    continue_once_a_caller_reads(server, control, monkeypatch)
    control.read_inline(answer, spin=spin)
    assert readers == [threading.current_thread()]


def test_an_answer_that_comes_after_the_caller_gave_up_is_read_by_the_listener(server, control):
    control.read_inline(answer := ask_while_stopped(server, control))
    assert not answer.done()
    os.kill(server.pid, signal.SIGCONT)
    assert answer.result(30) == messages.Published(b"")


def test_a_caller_interrupted_in_the_middle_of_an_answer_ends_the_connection(
    server, control, monkeypatch
):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr("gpucache.transport.control.connection._INLINE_READ_S", 30)
    answer = ask_while_stopped(server, control)
    monkeypatch.setattr(control._frames, "feed", interrupted)
    continue_once_a_caller_reads(server, control, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        control.read_inline(answer)
    assert answer.exception(30).cause is Cause.CANCELLED
