"""A program's handler replaces forebay's, and calls it. That program decides when the process ends."""

import pytest

from tests.process.program import as_process_1

SOURCE = """
import logging
events = Batcher(record, max_wait=NEVER)
events.put("before")

def handler(number, frame):
    {body}
    note("handled", "now")

previous = signal.getsignal(signal.SIGTERM)
signal.signal(signal.SIGTERM, handler)
try:
    signal.raise_signal(signal.SIGTERM)
    wait_for(lambda: events.stats().written)
    events.put("after")
finally:
    note("cleanup", "now")
"""


@pytest.mark.parametrize(
    "body",
    [
        "if callable(previous): previous(number, frame)\n    else: logging.debug('no previous handler')",
        "signal.signal(number, previous)\n    if callable(previous): previous(number, frame)",
        "previous(number, None) if callable(previous) else print()",
    ],
    ids=["else logs", "restores first", "no frame"],
)
def test_a_chained_call_flushes_and_the_program_lives(program, body):
    program.run(SOURCE.format(body=body))
    assert program.written == ["before", "after"]
    assert program.notes("handled") == program.notes("cleanup") == ["now"]


def test_a_handler_that_exits_only_in_its_else_is_told_why_the_process_lives(program):
    """This runs as process 1, which forebay would otherwise end with `os._exit`."""
    body = "give_up_sooner(); previous(number, frame) if callable(previous) else sys.exit()"
    wait = "wait_for(lambda: 'still running after SIGTERM' in open('stderr').read())"
    program.run(SOURCE.format(body=body) + wait, wrapper=as_process_1())
    assert program.written == ["before", "after"]


def test_a_child_lives_if_its_handler_restores_the_previous_one_until_a_second_signal(program):
    program.run(
        """
        import multiprocessing

        def work():
            events = Batcher(record, max_wait=NEVER)
            events.put("before")
            previous = signal.signal(signal.SIGTERM, lambda number, _: signal.signal(number, previous))
            sys.setswitchinterval(5)  # `pthread_kill` keeps the GIL, so the handler runs before any thread
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)
            time.sleep(0.1)
            events.put("after")
            signal.raise_signal(signal.SIGTERM)
            time.sleep(NEVER)

        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        assert child.exitcode == -signal.SIGTERM
        """
    )
    assert program.written == ["before", "after"]
