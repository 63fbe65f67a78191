"""Ctrl-C, signal handlers and destructors, landing at every bytecode of a call."""

import contextlib
import gc
import signal
import subprocess
import sys
import threading

import pytest

from forebay.channels import Closed, Empty, Full, bounded, broadcast, oneshot, unbounded, watch
from tests.bytecodes import ctrl_c_at, interrupt_at
from tests.channels.support import LONG, blocked, in_thread, until

# Ctrl-C can land between the making of a coroutine and its start.
pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


def at_every_bytecode(scenario):
    position = 0
    while scenario(position):
        position += 1
    assert position > 10


def used(capacity):
    """A channel that has been full, since a receive takes its quick path only below the high watermark."""
    sender, receiver = bounded(capacity)
    for item in range(capacity):
        sender.send(item)
    drain(receiver)
    return sender, receiver


def drain(receiver):
    items = []
    with contextlib.suppress(Empty, Closed):
        while True:
            items.append(receiver.recv_nowait())
    return items


@pytest.mark.parametrize("make", [lambda: bounded(2), lambda: broadcast(2), lambda: watch(0), oneshot])
def test_ctrl_c_in_a_send_leaves_no_lock_held_and_no_receiver_asleep(make):
    def scenario(position):
        sender, receiver = make()
        received = blocked(receiver, receiver.recv)
        reached = ctrl_c_at(position, lambda: sender.send(1))
        if not in_thread(sender.stats).result(LONG).high_watermark:
            sender.close()
            assert isinstance(received.exception(LONG), Closed)
        else:
            assert received.result(LONG) == 1
        return reached

    at_every_bytecode(scenario)


@pytest.mark.parametrize("receive", [lambda end: end.recv(), lambda end: end.recv_many(5)])
@pytest.mark.parametrize("sender_waits", [False, True])
def test_ctrl_c_in_a_receive_leaves_no_lock_held_and_no_sender_asleep(receive, sender_waits):
    def scenario(position):
        sender, receiver = used(1)
        sender.send(1)
        if sender_waits:
            sent = blocked(sender, sender.send, 2)
        reached = ctrl_c_at(position, lambda: receive(receiver))
        if not sender_waits:
            sent = in_thread(sender.send, 2)
        assert receiver.recv(LONG) == 2 or receiver.recv(LONG) == 2
        sent.result(LONG)
        return reached

    at_every_bytecode(scenario)


def test_ctrl_c_in_a_send_that_waits_leaves_nobody_in_line():
    def scenario(position):
        sender, receiver = bounded(1)
        sender.send(1)

        def send():
            with contextlib.suppress(Full):
                sender.send(2, timeout=1e-9)

        reached = ctrl_c_at(position, send)
        assert in_thread(receiver.recv).result(LONG) == 1
        sender.send_nowait(3)
        return reached

    at_every_bytecode(scenario)


@pytest.mark.parametrize("outer", ["send", "recv", "recv_many", "reserve", "stats"])
@pytest.mark.parametrize("backlog", [1, 2, 3])
def test_a_send_in_the_middle_of_any_call_is_delivered_or_refused(outer, backlog):
    def scenario(position):
        sender, receiver = used(3)
        sent, received = list(range(backlog)), []
        for item in sent:
            sender.send(item)

        def send(item, timeout=0):
            with contextlib.suppress(Full):
                sender.send(item, timeout=timeout)
                sent.append(item)

        def reserve():
            with contextlib.suppress(Full):
                sender.reserve_nowait().send(10)
                sent.append(10)

        calls = {
            "send": lambda: send(10),
            "recv": lambda: received.append(receiver.recv()),
            "recv_many": lambda: received.extend(receiver.recv_many(2)),
            "reserve": reserve,
            "stats": sender.stats,
        }
        reached = interrupt_at(position, lambda: send(20), calls[outer])
        assert sender.stats().high_watermark <= 3
        assert sorted(received + drain(receiver)) == sorted(sent)
        return reached

    at_every_bytecode(scenario)


@pytest.mark.parametrize("make", [unbounded, lambda: bounded(2, "drop_oldest"), lambda: broadcast(2)])
def test_a_channel_that_never_refuses_takes_a_send_in_the_middle_of_another(make):
    def scenario(position):
        sender, receiver = make()
        reached = interrupt_at(position, lambda: sender.send(2), lambda: sender.send(1))
        assert sorted(drain(receiver)) == ([1, 2] if reached else [1])
        return reached

    at_every_bytecode(scenario)


@pytest.mark.parametrize("make", [unbounded, lambda: broadcast(2), lambda: watch(0), oneshot])
def test_a_send_and_close_in_the_middle_of_a_receive_arrive_in_that_order(make):
    def scenario(position):
        sender, receiver = make()
        received = []

        def handler():
            with sender:
                sender.send(1)

        def receive():
            with contextlib.suppress(TimeoutError):
                received.append(receiver.recv(0))

        reached = interrupt_at(position, handler, receive)
        if reached:
            assert received + list(receiver) == [1]
        return reached

    at_every_bytecode(scenario)


def test_a_oneshot_takes_one_of_two_overlapping_sends():
    def scenario(position):
        sender, receiver = oneshot()
        sent = []

        def send(item):
            with contextlib.suppress(Closed):
                sender.send(item)
                sent.append(item)

        reached = interrupt_at(position, lambda: send(2), lambda: send(1))
        assert len(sent) == 1
        assert list(receiver) == sent
        return reached

    at_every_bytecode(scenario)


def test_a_signal_handler_does_not_queue_behind_the_send_that_it_interrupted():
    sender, receiver = bounded(1)
    sender.send("first")
    main = threading.get_ident()

    def interrupt_then_receive():
        until(lambda: sender.stats().blocked_senders == 1)
        while not handled:  # a signal that lands just before the thread sleeps does not wake it
            signal.pthread_kill(main, signal.SIGUSR1)
            threading.Event().wait(0.005)
        until(lambda: sender.stats().blocked_senders == 2)
        return [receiver.recv(LONG) for _ in range(3)]

    def handler(*_):
        if not handled:
            handled.append(True)
            sender.send("handler", timeout=LONG)

    handled = []
    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        received = in_thread(interrupt_then_receive)
        sender.send("main", timeout=LONG)
        assert received.result(LONG) == ["first", "handler", "main"]
    finally:
        signal.signal(signal.SIGUSR1, earlier)


def test_destructors_may_send_and_drop_handles_during_any_allocation():
    sender, receiver = unbounded()

    class Cyclic:
        def __init__(self, number):
            self.number, self.sender, self.cycle = number, sender.clone(), self

        def __del__(self):
            sender.send(self.number)

    received, thresholds = [], gc.get_threshold()
    gc.set_threshold(1)
    try:
        for number in range(500):
            Cyclic(number)
            sender.send(-1)
            received += receiver.recv_many(10)
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    sender.close()
    assert sorted(number for number in [*received, *receiver] if number >= 0) == list(range(500))


def test_exit_does_not_wait_for_a_lock_that_a_daemon_thread_holds():
    script = """
import threading
from forebay.channels import watch
sender, receiver = watch(0)
inside = threading.Event()
# With globals of its own, so that the thread does not keep the handles alive.
stall = eval("lambda _: (inside.set(), Event().wait())", {"inside": inside, "Event": threading.Event})
threading.Thread(target=sender.modify, args=[stall], daemon=True).start()
inside.wait()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=LONG)
