"""Release and the guard in a real kernel, of the current stack and of Colab's."""

import time

import pytest

from tests.kernels import kernel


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


def test_a_users_variables_stay_and_are_named(notebook):
    notebook.run("kept = big(); kept")
    printed = notebook.run("_ = 'mine'; print([h.name for h in sk.release().holders], _)")
    assert printed == "['kept'] mine"
    assert notebook.run("del kept, _; print(ref())") == "None"


def test_a_leak_under_the_guard_ends_in_an_exception_and_the_kernel_lives(notebook):
    notebook.run("guard = sk.guard(limit=sk.usage().process + 300e6); leak = []")
    loop = "for _step in range(300): leak.append(np.ones(10_000_000, np.uint8)); time.sleep(0.005)"
    message = notebook.run(loop)
    assert message.startswith("MemoryBudgetError") and "leak (list" in message
    assert 25 <= int(notebook.run("time.sleep(0.3); print(len(leak))")) <= 60
    assert notebook.run("leak.clear(); time.sleep(0.3)") == ""
    assert notebook.run(loop).startswith("MemoryBudgetError")
    # Memory that grows between cells must not raise inside the kernel's own loop.
    notebook.run("import threading; threading.Timer(0.2, lambda: leak.append(big())).start()")
    time.sleep(1)
    assert notebook.run("guard.stop(); leak.clear(); print('alive')") == "alive"


def test_a_guarded_block_names_locals_and_ends_with_the_block(notebook):
    message = notebook.run("""
        def train():
            history = []
            with sk.guard(limit=sk.usage().process + 100e6):
                for _ in range(300):
                    history.append(np.ones(10_000_000, np.uint8))
                    time.sleep(0.005)
        train()
    """)
    assert "history in train()" in message
    assert notebook.run("x = big(); time.sleep(0.3); del x; sk.release();") == ""
