"""All that a batcher accepts with its default options is saved in time, whatever the sink does."""

import os
import signal
from pathlib import Path

import pytest

from forebay import DeadLetters

FILL = """
events = Batcher(globals()[sys.argv[1]], name="events", **OPTIONS)
accepted = 0
try:
    for number in range(COUNT):
        events.put_nowait({"id": number, "text": f"{number:10}" * (SIZE // 10)})
        accepted += 1
except Full:
    pass
note("accepted", accepted)
"""


def fill_and_end(program, sink, number, count, size, before="", **options):
    """With no signal `number`, the program ends by itself."""
    source = f"{before}\nOPTIONS, COUNT, SIZE = {options}, {count}, {size}{FILL}"
    program.start(source + ("idle()" if number else ""), sink)
    if number:
        program.signal_when("ready", number)
    program.wait(-number)
    [accepted] = program.notes("accepted")
    letters = DeadLetters(Path(os.environ["FOREBAY_HOME"], "events"))
    saved = sorted((letter.item["id"], len(letter.item["text"])) for letter in letters)
    assert saved == [(each, size) for each in range(accepted)], program.stderr
    assert "lost" not in program.stderr
    return accepted


@pytest.mark.parametrize(
    ("sink", "number"),
    [("down", signal.SIGTERM), ("hang", signal.SIGHUP), ("confused", signal.SIGTERM), ("down", 0)],
)
def test_every_accepted_item_is_saved_even_past_max_dead(program, sink, number):
    assert fill_and_end(program, sink, number, 600, 2000, "give_up_sooner()", max_dead=100_000) == 600


@pytest.mark.slow
@pytest.mark.parametrize("size", [1000, 20_000, 60_000])
def test_every_accepted_item_of_10_000_offered_is_saved_at_sigterm(program, size):
    assert fill_and_end(program, "down", signal.SIGTERM, 10_000, size) * size >= min(10_000 * size, 150e6)


def test_with_dir_a_bad_item_that_cannot_be_saved_is_not_called_lost(program):
    source = """
        from forebay import BadItem

        def refuse(batch):
            raise BadItem

        give_up_sooner()
        events = Batcher(globals()[sys.argv[1]], name="events", dir="spool", dead_letters=down)
        events.put(sys.argv[1])
    """
    program.run(source, "refuse")
    assert "stay in dir for the next start" in program.stderr and "lost" not in program.stderr
    program.run(source, "record")
    assert program.written == ["refuse", "record"]


def test_what_is_printed_at_exit_shows_no_item_and_no_message_of_the_sinks(program):
    program.run("""
        def refuse(items):
            raise ConnectionRefusedError(f"cannot send {items}")

        give_up_sooner()
        batchers = [Batcher(refuse), Batcher(refuse, dead_letters=refuse), Batcher(refuse, dir="spool")]
        for batcher in batchers:
            batcher.put("secret")
    """)
    assert program.stderr.count("forebay: batcher") == 3
    assert "secret" not in program.stderr and "cannot send" not in program.stderr
