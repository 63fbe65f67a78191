"""Which later handlers expect the one that they call to end the process."""

import signal
import sys
from unittest.mock import MagicMock

import pytest

from forebay.process.chaining import expects_death

FATAL = [
    "if callable(previous): previous()\nelse: signal.signal(15, signal.SIG_DFL); os.kill(os.getpid(), 15)",
    "if callable(previous): previous()\nelif previous == signal.SIG_DFL: os._exit(143)",
    "log()\nif callable(previous): log(); return previous()\nraise SystemExit(143)",
    "if callable(previous): previous()\nelse: raise KeyboardInterrupt",
    "if callable(previous): previous()\nelse: log.helper_that_dies()",
    "if not callable(previous): sys.exit(143)\nprevious()",
    "if not callable(previous): log.helper_that_dies()\nelse: previous()",
    "if previous is signal.SIG_DFL: signal.raise_signal(15)\nelif callable(previous): previous()",
    "if callable(previous) and previous is not log: previous()\nelse: os._exit(1)",
    "if previous is not None: previous()\nelse: os._exit(1)",
    "try: log()\nfinally:\n if callable(previous): previous()\n else: os._exit(1)",
    "for each in [previous]:\n if callable(each): each()\n else: sys.exit(1)",
]
GRACEFUL = [
    "previous()",
    "log()\nif callable(previous): previous()",
    "if callable(previous): log(); previous()\nlog()",
    "if previous not in (signal.SIG_DFL, signal.SIG_IGN, None): previous()\nlog()",
    "if callable(previous): previous()\nlog(); sys.exit(0)",
    "if callable(previous): previous()\nlog(); os._exit(0)",
    "if stopping: os._exit(1)\nif callable(previous): previous()",
    "if stopping: signal.signal(15, signal.SIG_DFL); os.kill(0, 15)\nif callable(previous): previous()",
    "if not stopping:\n if callable(previous): previous()\nelse: os._exit(1)",
    "if callable(previous): previous()\nif stopping: os._exit(1)",
    "if callable(previous):\n try: previous()\n except Exception: log()",
    "with log:\n if callable(previous): previous()",
    "for each in [previous]:\n if callable(each): each()\nlog()",
]


@pytest.mark.parametrize("body", FATAL + GRACEFUL)
def test_a_handler_expects_death_if_it_would_otherwise_have_caused_it(body):
    answers = []
    names = {name: MagicMock() for name in ("log", "os", "sys")}
    names |= {"signal": MagicMock(SIG_DFL=signal.SIG_DFL), "stopping": False}
    names["previous"] = lambda: answers.append(expects_death(sys._getframe(1)))
    exec("def handler():\n " + body.replace("\n", "\n "), names)
    names["handler"]()
    assert answers == [body in FATAL]
