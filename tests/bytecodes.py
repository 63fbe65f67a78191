"""Intrudes on a call between any two of forebay's bytecodes, as a signal handler or a destructor would."""

import gc
import os
import sys
from itertools import count

import forebay

SOURCE = os.path.dirname(forebay.__file__)


def interrupt_at(position, interruption, call, *later):
    """Run `call`, and `interruption` before its nth bytecode in forebay. False if it has fewer.

    It comes again at each of the `later` positions.
    """
    steps, ahead = count(), [position, *later]

    def trace(frame, event, argument):
        if not ahead or not frame.f_code.co_filename.startswith(SOURCE):
            return None
        if "memory_" in frame.f_code.co_qualname:
            return None  # estimating an item's memory changes nothing, and has many bytecodes
        if event == "call" and _in_destructor(frame):
            return None  # what is raised there is swallowed
        frame.f_trace_opcodes = True
        if event == "opcode" and next(steps) == ahead[0]:
            del ahead[0]
            interruption()
        return trace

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
    return frame is not None and (frame.f_code.co_name == "__del__" or _in_destructor(frame.f_back))
