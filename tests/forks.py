"""Running part of a test in a forked child, which may hang or break without harm to the rest."""

import contextlib
import faulthandler
import functools
import gc
import multiprocessing
import os
import signal
import sys
import threading
import traceback

import psutil

from streamkit.memory import release
from tests.waiting import until


def in_a_child(work, seconds=120):
    """What `work` returns. Its exception, or where it was stuck, fails the test."""
    ours, theirs = multiprocessing.Pipe()

    def run():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        faulthandler.register(signal.SIGUSR1, sys.__stderr__)
        try:
            theirs.send((work(), None))
        except BaseException:
            theirs.send((None, traceback.format_exc()))
        os._exit(0)

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    theirs.close()
    try:
        if not ours.poll(seconds):
            os.kill(child.pid, signal.SIGUSR1)
            child.join(0.5)
            raise AssertionError("the child is stuck")
        result, fault = ours.recv()
    finally:
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(child.pid).children(recursive=True):
                process.kill()
        child.kill()
        child.join()
    assert fault is None, fault
    return result


def undisturbed(test):
    """Run a test that reads the process's counters where nothing of earlier tests can move them.

    A forked child has none of their threads and processes, and never collects their garbage.
    """

    @functools.wraps(test)
    def run(**fixtures):
        def settle_and_test():
            gc.freeze()
            release.give_back(release.in_use())  # or growth would only fill the freed heap
            test(**fixtures)

        in_a_child(settle_and_test)

    return run


def leftovers():
    """Threads and processes that are at work. Two threads live for as long as any cache does."""
    lasting = ("MainThread", "streamkit-memory", "streamkit-saver")
    others = set(threading.enumerate()) - {threading.current_thread()}
    threads = [one.name for one in others if one.name not in lasting]
    return threads + psutil.Process().children()


def until_nothing_is_left():
    with contextlib.suppress(AssertionError):
        until(lambda: not leftovers(), 10)
    assert not (left := leftovers()), left
