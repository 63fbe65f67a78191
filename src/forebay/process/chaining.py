"""Tells whether a later signal handler, which is calling forebay's, expects it to end the process.

Handlers that call the one they replaced are of two kinds:

    def graceful(number, frame):            def fatal(number, frame):
        stopping.set()                          if callable(previous):
        if callable(previous):                      previous(number, frame)
            previous(number, frame)             else:
                                                    die()

Without forebay `previous` would be the default action, which is not callable. So the first program would
shut down in its own time, and the second would die. Each must still do so, yet both make the same call.
They differ only in the code that they skip, so nothing simpler than reading the caller's code tells them
apart. Nothing is patched, and a wrong answer loses no item: the process drains, or else goes on.
"""

from __future__ import annotations

import dis
from itertools import pairwise
from types import FrameType

_NEVER_FALLS_THROUGH = ("RETURN_", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


def expects_death(caller: FrameType) -> bool:
    """Whether `caller` would do something else in place of this call, had there been no handler to call."""
    code = list(dis.get_instructions(caller.f_code))
    call = max(each.offset for each in code if each.offset <= caller.f_lasti)
    actions = {each.offset for each in code if each.opname.startswith(("CALL", "RAISE"))}
    successors = {each.offset: [each.argval] * (each.opcode in dis.hasjrel) for each in code}
    for each, following in pairwise(code):
        if not each.opname.startswith(_NEVER_FALLS_THROUGH):
            successors[each.offset].append(following.offset)
    for test in _tests_of_the_previous_handler(code, call):
        graph = {**successors, test: []}  # in a loop, each branch would otherwise lead to the other
        first, second = (_reachable(graph, start) for start in successors[test])
        # If both branches lead to the call, one of them is a guard, such as `if not callable(...): die()`.
        skipped = first ^ second if call in first & second else second if call in first else first
        if call in first | second and actions & (skipped - _reachable(graph, call)):
            return True
    return False


def _tests_of_the_previous_handler(code: list[dis.Instruction], call: int) -> set[int]:
    """The last conditional jump before the call, and any whose condition names `SIG_DFL` or `callable`."""
    found, last, named = set(), set(), False
    for each in code:
        if each.offset < call and each.opname.startswith("POP_JUMP"):
            last = {each.offset}
            found |= last if named else set()
        named = each.argval in ("SIG_DFL", "callable") or (named and not each.opname.startswith("POP_"))
    return found | last


def _reachable(successors: dict[int, list[int]], start: int) -> set[int]:
    """The offsets that can run from `start` on, if nothing raises."""
    found, pending = set(), [start]
    while pending:
        if (offset := pending.pop()) not in found:
            found.add(offset)
            pending += successors[offset]
    return found
