"""Ctrl-C at chosen points, and at random moments."""

import contextlib
import gc
import inspect
import itertools
import random
import signal
import sys

MOST_INTERRUPTS = 300  # On a busy machine, a loop may hardly start between two.


@contextlib.contextmanager
def no_collections():
    """Python swallows an interrupt in any finalizer, and the collector runs those of earlier garbage at any point."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@contextlib.contextmanager
def at_point(number):
    """Interrupts where Python would look for a signal: on entering a function, or after a call of one written in C.

    Yields a list, which is not empty once that has happened.
    """
    points, fired = itertools.count(), []

    def hook(frame, event, _):
        # An error from a hook at a generator's entry would skip its `finally`, as no signal does.
        entering = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (entering or event == "c_return") and frame.f_code.co_filename != __file__ and next(points) == number:
            fired.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise KeyboardInterrupt

    with no_collections():
        sys.setprofile(hook)
        try:
            yield fired
        finally:
            sys.setprofile(None)


def take_all(batches, seen, number):
    """Loops until it is interrupted at that point, and then loops again. Returns where that was, or None."""
    try:
        with at_point(number) as fired:
            seen.extend(batches)  # In one step, so that what has been handed over is kept.
            sys.setprofile(None)
    except KeyboardInterrupt:
        seen.extend(batches)
    else:
        assert not fired, f"an interrupt at {fired[0]} was swallowed"
    return fired[0] if fired else None


@no_collections()
def take_under_fire(batches, finished, seconds, seed):
    """Loops until `finished(seen)`, each time for about `seconds`. Returns the items, and the number of interrupts."""
    seen, generator, sent, caught = [], random.Random(seed), [], 0

    def interrupt(*_):
        sent.append(None)
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    while not finished(seen):
        try:
            if caught < MOST_INTERRUPTS:
                signal.setitimer(signal.ITIMER_REAL, seconds * 30 ** generator.uniform(-1, 1))
            seen.extend(batches)
            signal.setitimer(signal.ITIMER_REAL, 0)
        except KeyboardInterrupt:
            caught += 1
    assert caught == len(sent), f"{len(sent) - caught} of {len(sent)} interrupts were swallowed"
    return seen, caught
