"""Intrudes on a call between any two of forebay's bytecodes, as a signal handler or a destructor would."""

import dis
import gc
import os
import sys
from functools import cache
from itertools import count, pairwise

import pytest

import forebay

SOURCE = os.path.dirname(forebay.__file__)
SOME_THEN_ALL = pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.slow)])
"""Each point costs a round with a new batcher, so a quick run takes a sample."""


# These neither read nor change anything that an intruder can reach, and cannot fail.
INERT = (
    *("LOAD_FAST", "LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_CLOSURE", "PUSH_NULL", "KW_NAMES"),
    *("PRECALL", "COPY", "SWAP", "IS_OP", "BUILD_TUPLE", "BUILD_SLICE", "MAKE_", "NOP", "NOT_TAKEN"),
)


@cache
def _redundant(code):
    """The offsets at which an interruption would be the same as one bytecode earlier."""
    edges = {edge for entry in dis.Bytecode(code).exception_entries for edge in (entry.start, entry.end)}
    return {
        this.offset
        for before, this in pairwise(dis.get_instructions(code))
        if before.opname.startswith(INERT) and not this.is_jump_target and this.offset not in edges
    }


def interrupt_at(position, interruption, call, *later):
    """Run `call`, and `interruption` at its nth point between bytecodes in forebay. False if it has fewer.

    Points that nothing could tell apart count as one. It comes again at each of the `later` positions.
    """
    steps, ahead = count(), [position, *later]

    def trace(frame, event, argument):
        if not ahead or not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if "memory_" in frame.f_code.co_qualname:
            return None  # estimating an item's memory changes nothing, and has many bytecodes
        if _in_destructor(frame):
            return None  # what is raised there is swallowed
        redundant = _redundant(frame.f_code)

        def trace_frame(frame, event, argument):
            if frame.f_lasti not in redundant and event == "opcode" and ahead and next(steps) == ahead[0]:
                del ahead[0]
                interruption()
            return trace_frame

        frame.f_trace = trace_frame
        frame.f_trace_opcodes = True
        return trace_frame

    def apart():
        # Unlike a signal, a tracer can raise in the bytecodes that end an `except` block, whose exception
        # then counts as being handled for ever. A generator keeps that state to itself.
        yield call()

    earlier = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # 3.12 makes no opcode events unless asked before settrace
    gc.disable()  # or it could land in the finalizer of an earlier round's garbage
    sys.settrace(trace)
    try:
        next(apart())
    finally:
        sys.settrace(earlier)
        gc.enable()
    return not ahead


def ctrl_c_at(position, call, first=lambda: None):
    """As `interrupt_at`, with a handler that runs `first` and raises KeyboardInterrupt."""

    def press():
        first()
        raise KeyboardInterrupt

    try:
        return interrupt_at(position, press, call)
    except KeyboardInterrupt:
        return True


def _in_destructor(frame):
    while frame.f_code.co_name not in ("__del__", "apart"):
        frame = frame.f_back
    return frame.f_code.co_name == "__del__"
