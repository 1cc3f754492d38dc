"""Ctrl-C at a chosen line."""

import contextlib
import sys


@contextlib.contextmanager
def ctrl_c_after(num_lines, modules):
    """Counts the lines that run in modules with these endings. Yields a list that gets the interrupt."""
    caught = []

    def trace(frame, event, _):
        nonlocal num_lines
        if not frame.f_globals.get("__name__", "").endswith(modules):
            return None
        if event == "line" and (num_lines := num_lines - 1) == 0:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield caught
    except KeyboardInterrupt as interrupt:
        caught.append(interrupt)
    finally:
        sys.settrace(previous)
