"""Release and the guard in a real kernel, of the current stack and of Colab's."""

import re

import pytest

from tests.kernels import kernel
from tests.waiting import until


@pytest.fixture(scope="module")
def notebook(kernel_python):
    with kernel(kernel_python) as running:
        running.run("""
            import time, weakref, numpy as np, streamkit as sk
            from tests.memory.probe import resident
            def big():
                global ref
                array = np.ones(200_000_000, np.uint8)
                ref = weakref.ref(array)
                return array
            def freed(**options):
                before = resident()
                report = sk.release(**options)
                print(ref() is None, before - resident() > 190e6, report.ram > 190e6)
            sk.release();  # the first one loads modules and the GPU's driver, which take memory
        """)
        yield running


@pytest.mark.parametrize("error", ["ValueError", "KeyboardInterrupt"])
def test_a_local_held_by_a_traceback_is_freed(notebook, error):
    notebook.run(f"def fail():\n    local = big()\n    raise {error}")
    assert notebook.run("fail()").startswith(error)
    assert notebook.run("freed()") == "True True True"


def test_an_array_held_by_out_is_freed_unless_asked_not_to(notebook):
    notebook.run("big()")
    assert notebook.run("freed(history=False)") == "False False False"
    assert notebook.run("freed()") == "True True True"
    notebook.run("41 + 1")
    assert notebook.run("print(_)") == "42"


def test_results_that_take_no_memory_stay(notebook):
    for cell in ("[big()]", "{'again': _}", "0.93"):
        notebook.run(cell)
    assert notebook.run("freed(); print(_, list(Out.values())[-1])") == "True True True\n0.93 0.93"
    notebook.run("'next'")
    assert notebook.run("print(_, __)") == "next 0.93"


def test_a_users_variables_stay_and_are_named(notebook):
    notebook.run("kept = big(); kept")
    printed = notebook.run("_ = 'mine'; print([h.name for h in sk.release().holders], _)")
    assert printed == "['kept'] mine"
    assert notebook.run("del kept, _; print(ref())") == "None"


LEAK = """
    import sys, threading, traceback
    from streamkit.memory.budget import pressure
    from tests.waiting import until

    def leak_until_stopped(into, limit):
        while sk.usage().process < limit + 50e6:
            into.append(np.ones(10_000_000, np.uint8))
        until(lambda: False)

    def main_frame():
        return sys._current_frames()[threading.main_thread().ident]
"""


def test_a_leak_under_the_guard_ends_in_an_exception_and_the_kernel_lives(notebook, tmp_path):
    notebook.run(LEAK)
    notebook.run("limit = sk.usage().process + 300e6; guard = sk.guard(limit=limit); leak = []")
    loop = "leak_until_stopped(leak, limit)"
    message = notebook.run(loop)
    assert message.startswith("MemoryBudgetError") and "leak (list" in message
    assert 25 <= int(notebook.run("print(len(leak))")) <= 40
    assert notebook.run("leak.clear(); pressure.look()") == ""
    assert notebook.run(loop).startswith("MemoryBudgetError")
    # Memory that grows between cells must not raise inside the kernel's own loop.
    grown = tmp_path / "grown"
    notebook.run(f"""
        def grow():
            until(lambda: "run_cell" not in str(traceback.extract_stack(main_frame())))
            leak.append(big())
            pressure.look()
            open({str(grown)!r}, "w").close()
        threading.Thread(target=grow).start()
    """)
    until(grown.exists)
    assert notebook.run("guard.stop(); leak.clear(); print('alive')") == "alive"


def test_a_guarded_block_names_locals_and_ends_with_the_block(notebook):
    notebook.run(LEAK)
    message = notebook.run("""
        def train():
            history, limit = [], sk.usage().process + 100e6
            with sk.guard(limit=limit):
                leak_until_stopped(history, limit)
        train()
    """)
    assert "history in train()" in message
    assert notebook.run("x = big(); pressure.look(); del x; sk.release();") == ""


def test_cell_results_and_the_traceback_are_named(notebook):
    ask = "print([str(one) for one in sk.release(history=False).holders])"
    notebook.run("big()")
    assert re.search(r"Out\[\d+\] \(ndarray, 191 MiB.*sk.release.*shared with _", notebook.run(ask))
    notebook.run("sk.release()\ndef fail():\n    local = big()\n    1 / 0\nfail()")
    assert re.match(r"\['the last traceback \(\w+, 191 MiB", notebook.run(ask))
    notebook.run("sk.release();")
