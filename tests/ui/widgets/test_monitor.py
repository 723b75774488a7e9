import gc
import itertools
import re
import threading
import time
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.utils.data import DataLoader
from torchvision import transforms as T

import streamkit as sk
from streamkit.memory.budget import gpu
from streamkit.ui.widgets.panel import Panel
from streamkit.ui.widgets.turns import turns
from tests.data import cache_of, class_images, write_zip
from tests.forks import undisturbed
from tests.kernels import kernel


@pytest.fixture
def panel():
    sk.release()
    yield (made := Panel(""))
    made.close()


def leaves(widget):
    if not hasattr(widget, "children"):
        return [widget]
    return [leaf for child in widget.children for leaf in leaves(child)]


def text_of(widget):
    return "".join(getattr(leaf, "value", "") for leaf in leaves(widget))


def page(panel):
    return text_of(panel.widget)


def note(panel):
    (found,) = (one for one in leaves(panel.widget) if '"sk-note"' in getattr(one, "value", ""))
    return found.value


def buttons(panel, label):
    """Those that can be seen, from the top."""
    rows = [row for row in panel.widget.children if row.layout.display != "none"]
    return [one for row in rows for one in leaves(row) if one.description == label]


def click(panel, label):
    """Of several datasets' buttons, the newest's."""
    buttons(panel, label)[-1].click()
    return note(panel)


def blocks():
    data = sk.CachedDataset([np.ones(10 << 20, np.uint8)] * 5)
    list(data), list(data)
    return data


def test_outside_a_notebook_it_prints_text(capsys, small_zip):
    data, threads = sk.ImageDataset(small_zip), threading.active_count()
    sk.monitor()
    out = capsys.readouterr().out
    assert "RAM" in out and f"small.zip: {len(data)} samples, 0% cached" in out
    assert threading.active_count() <= threads


def test_it_shows_datasets_the_loader_folds_and_releases(panel, small_zip):
    for fold in sk.folds(sk.ImageDataset(small_zip), 2):
        list(sk.Loader(fold.val, 4))
        for _ in sk.Loader(fold.train, 4):
            panel.refresh()
    html = page(panel)
    assert html.count(">small.zip <") == 1 and "100% cached" in html and "% hits" in html
    assert "images/s" in html and "waits for data" in html
    assert "fold 0" in html or "fold 1" in html or html.count("stroke-dasharray") >= 2
    assert "sk-release" in html and "peak " in html and ("No GPU" in html or sk.usage().gpus)


def test_gpus_and_hostile_names_are_shown_as_text(panel, tmp_path, monkeypatch):
    device = gpu.Gpu("T4 <i>", 1 << 30, 2 << 30, 15 << 30, 3 << 30, 88)
    monkeypatch.setattr(gpu, "gpus", lambda: (device, device))
    data = sk.ImageDataset(write_zip(tmp_path / '"><img src=x onerror=f()>.zip', class_images(3)))
    panel.refresh()
    html = page(panel) + click(panel, "Release")
    assert len(data) and "<img" not in html and "&lt;img" in html and "T4 <i>" not in html
    assert "GPU 1 · T4" in html and "of 15.0 GiB" in html and "2.00 GiB reserved · 88% busy" in html


@pytest.mark.parametrize("label", ["Release all", "Release cache", "Release", "Free GPU"])
@undisturbed
def test_buttons_say_what_they_freed(panel, label):
    data = blocks()
    sk.release(cache=False)  # so that the heap has nothing more to give back
    panel.refresh()
    said = click(panel, label)
    assert bool(cache_of(data).ram.size) == (label == "Free GPU")
    if label != "Free GPU":
        assert 45 <= float(re.search(r"Released ([\d.]+) MiB of RAM", said)[1]) < 90


def test_the_budget_control(panel):
    sk.configure(memory="128MiB")
    assert "96.0 MiB" in click(panel, "−") and sk.usage().budget == 96 << 20
    click(panel, "+"), click(panel, "+")
    assert sk.usage().budget == 192 << 20 and re.search(
        "Budget</span> <b[^>]*>192 MiB", page(panel)
    )


@undisturbed
def test_a_variable_goes_only_by_its_own_rows_answer(panel, space, monkeypatch):
    clock = types.SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("streamkit.ui.widgets.panel.time", clock)
    space.update({"a": np.ones(60 << 20, np.uint8), "b": {"<i>": np.ones(40 << 20, np.uint8)}})
    panel.refresh()
    assert "60.0 MiB RAM" not in page(panel)
    click(panel, "Largest variables")
    assert re.search("60.0 MiB RAM.*40.0 MiB RAM.*In no variable", page(panel))
    ask_a, ask_b = buttons(panel, "Delete")[:2]
    delete_a, delete_b = buttons(panel, "Delete it")[:2]
    delete_a.disabled = False  # as on a page that still shows an earlier list
    ask_a.click(), delete_a.click()
    assert "a" in space
    clock.monotonic = itertools.count(1).__next__  # from here on, there is time to read
    ask_a.click(), ask_a.click(), ask_b.click(), ask_b.click()
    assert delete_a.disabled and not delete_b.disabled
    assert "a" in space and space["b"] and "<i>" not in page(panel).replace("<i style", "")
    for _ in range(2):
        ask_a.click(), delete_a.click()
    assert "a" not in space and space["b"]
    assert 55 < float(re.search(r"Deleted a.*Released ([\d.]+) MiB", note(panel))[1]) < 90
    ask_b.click()
    space["b"] = {"<i>": "another"}
    delete_b.click()
    assert "was left alone" in note(panel) and space["b"] == {"<i>": "another"}


def test_the_loader_tile_forgets_a_loader_once_another_feeds_the_training(panel, monkeypatch):
    monkeypatch.setattr("streamkit.ui.widgets.reading._PAUSE", 0)
    list(sk.Loader(range(8), num_workers=0))
    time.sleep(0.2)
    panel.refresh()
    assert "it last waited" in page(panel)
    monkeypatch.setattr(turns, "last_optimiser_step", time.perf_counter())
    panel.refresh()
    assert "it last waited" not in page(panel) and "no sk.Loader is running" in page(panel)


def test_it_shows_each_folds_memory_and_the_verdict(panel, space):
    kept = space["kept"] = []
    with pytest.warns(UserWarning, match="mostly in kept"):
        for _ in sk.folds(range(9), 3, stratify=False):
            kept.append(np.ones(40 << 20, np.uint8))
    panel.refresh()
    assert re.search("fold 0.*fold 1.*fold 2.*RAM grows by.*mostly in kept", page(panel))


def test_datasets_of_one_archive_can_be_told_apart(panel, small_zip):
    kept = [sk.ImageDataset(small_zip, T.Resize(size)) for size in (8, 16)]
    kept += [sk.ImageDataset(small_zip, size=size) for size in (8, 16)]
    panel.refresh()
    names = re.findall(r"<div>(small.zip[^<]*) <", page(panel))
    assert len(set(names)) == len(kept) and "small.zip · Resize(16)" in names


def test_it_holds_no_dataset_and_late_or_concurrent_clicks_are_harmless(panel):
    data = blocks()
    panel.refresh()
    gone = weakref.ref(data), weakref.ref(cache_of(data))
    del data
    gc.collect()
    assert not any(ref() for ref in gone)
    notes = []
    for widget in leaves(panel.widget):
        widget.observe(lambda change: notes.append(change.new), "value")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda button: button.click(), panel.buttons * 2))
    assert any("Released" in one for one in notes) and not any("failed" in one for one in notes)


@pytest.fixture(scope="module")
def notebook(kernel_python):
    with kernel(kernel_python) as running:
        running.run("import threading, time, ipywidgets, numpy as np, streamkit as sk")
        yield running


def messages(notebook, code):
    seen = []
    notebook.client.execute_interactive(code, output_hook=seen.append, timeout=60)
    assert not [message["content"] for message in seen if message["msg_type"] == "error"]
    return seen


@pytest.mark.parametrize("code", ["sk.monitor()", "sk.monitor()\npass", "m = sk.monitor()"])
def test_one_panel_is_shown_and_replaces_the_last(notebook, code):
    count = "print(len(get_ipython().kernel.comm_manager.comms))"
    notebook.run("sk.monitor()")
    before = notebook.run(count)
    kinds = [message["msg_type"] for message in messages(notebook, code)]
    assert kinds.count("display_data") == 2 and "execute_result" not in kinds
    assert notebook.run("print(sum('monitor' in t.name for t in threading.enumerate()))") == "1"
    assert int(notebook.run(count)) == int(before)


def test_without_its_thread_it_refreshes_between_batches_and_after_the_cell(notebook):
    notebook.run(
        "sk.Loader; m = sk.monitor()._view; m._closed.set(); m._thread.join(); m._closed.clear()"
    )

    def redraws(code):
        sent = [
            m["content"]["data"] for m in messages(notebook, code) if m["msg_type"] == "comm_msg"
        ]
        return sum("<svg" in str(data) for data in sent)

    idle = redraws("time.sleep(2.5)")
    assert 1 <= idle <= 2
    assert redraws("for _ in sk.Loader(range(25), num_workers=0): time.sleep(0.1)") >= idle + 2


def test_a_click_is_served_mid_cell_and_queued_cells_keep_their_order(notebook):
    ours, theirs = notebook.run("""
        log = []
        data = sk.CachedDataset([np.ones(1 << 20)] * 4); list(data)
        other = ipywidgets.Button(); other.on_click(lambda _: log.append("other"))
        buttons = {b.description: b for b in sk.monitor()._view.panel.buttons}
        print(buttons["Release all"].comm.comm_id, other.comm.comm_id)
    """).split()
    client = notebook.client
    notebook.start("""
        for _ in sk.Loader(range(600), num_workers=0):
            time.sleep(0.05)
            if not sk.usage().cache: log.append('freed'); break
    """)
    client.execute("log.append('first')")
    for comm_id in (theirs, ours):
        content = {"comm_id": comm_id, "data": {"method": "custom", "content": {"event": "click"}}}
        client.shell_channel.send(client.session.msg("comm_msg", content))
    client.execute("log.append('second')")
    log = notebook.run("print(*log)").split()
    # Ipykernel 7 itself lets other widgets' messages overtake a waiting cell.
    assert log in (["freed", "first", "other", "second"], ["freed", "other", "first", "second"])


def test_a_click_on_a_subshell_is_served_with_no_loader_running(notebook):
    if notebook.run("import ipykernel; print(ipykernel.version_info[0])") == "6":
        pytest.skip("subshells came with ipykernel 7")
    client = notebook.client
    client.control_channel.send(client.session.msg("create_subshell_request", {}))
    subshell = client.get_control_msg(timeout=30)["content"]["subshell_id"]
    comm_id = notebook.run("""
        data = sk.CachedDataset([np.ones(1 << 20)] * 4); list(data)
        buttons = {b.description: b for b in sk.monitor()._view.panel.buttons}
        print(buttons["Release all"].comm.comm_id)
    """)
    notebook.start("for _ in range(400): time.sleep(0.05 * bool(held := sk.usage().cache))")
    content = {"comm_id": comm_id, "data": {"method": "custom", "content": {"event": "click"}}}
    message = client.session.msg("comm_msg", content)
    message["header"]["subshell_id"] = subshell
    client.shell_channel.send(message)
    assert notebook.run("print(held)") == "0"


def test_emptying_what_forked_workers_share_says_that_they_hold_it(panel):
    outputs = [np.ones(200 << 20, np.uint8)]
    for _ in DataLoader(range(1), num_workers=1, multiprocessing_context="fork"):
        click(panel, "Largest variables")
        time.sleep(0.4)  # an earlier click counts as aimed at the list before
        (row,) = (row for row in panel.widget.children if "outputs in" in text_of(row))
        for label in "Delete", "Empty it":
            next(one for one in row.children if one.description == label).click()
        assert outputs == [] and "workers do until they end" in note(panel)
