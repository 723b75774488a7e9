import time

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as T
from torchvision import tv_tensors

import streamkit as sk
from streamkit.util import progress
from tests.data import images, write_zip


def test_reprs_give_the_figures_and_escape_every_name(tmp_path, monkeypatch):
    names = [f"<u>/{i}.png" for i in range(6)] + [f"dog/{i}.png" for i in range(2)]
    path = write_zip(tmp_path / "<u>.zip", images(names))
    sk.configure(memory=1200)
    data = sk.ImageDataset(path, T.Resize((10, 10)))
    monkeypatch.setattr("__main__.<u>", np.zeros(16 << 20, np.uint8), raising=False)
    shown = {
        "about 2.34 KiB; at most 50% fits in the budget of 1.17 KiB": data._repr_html_(),
        "3 train, 3 val": next(sk.folds(data, 2))._repr_html_(),
        "dog/": sk.open(path)._repr_html_(),
        "16.0 MiB": sk.release()._repr_html_(),
    }
    for expected, html in shown.items():
        assert expected in html and "&lt;u&gt;" in html and "<u>" not in html
    assert "width:33.3%" in data._repr_html_() and data.stats.misses == 0


def test_show_overlays_masks():
    mask = torch.zeros(20, 20, dtype=torch.uint8)
    mask[:, 10:] = 1
    sample = {"image": torch.full((3, 20, 20), 100, dtype=torch.uint8), "m": tv_tensors.Mask(mask)}
    sheet = sk.CachedDataset([sample]).show()
    assert sheet.getpixel((30, 70)) == (100, 100, 100) and sheet.getpixel((130, 70)) == (
        177,
        80,
        80,
    )


@pytest.mark.usefixtures("no_collector")
def test_bars_appear_after_a_second_and_can_be_turned_off(capsys):
    sk.configure(progress=True)
    shown = progress.bar("Shown", 2)
    sk.configure(progress=False)
    with shown, progress.bar("Hidden", 2) as hidden:
        shown.update()
        assert not capsys.readouterr().err
        time.sleep(1.1)
        shown.update()
        hidden.update()
    printed = capsys.readouterr().err
    assert "Shown" in printed and "Hidden" not in printed


def test_labels_that_are_not_ascii_are_shown_as_text(tmp_path):
    names = ["猫/1.png", "кошка/2.png", "<b>é/3.png"]
    grid = sk.ImageDataset(write_zip(tmp_path / "a.zip", images(names))).show()
    html = grid._repr_html_()
    assert ">猫<" in html and ">кошка<" in html and "&lt;b&gt;é" in html and "<b>" not in html
    assert isinstance(grid, Image.Image) and grid.copy().size == grid.size


def test_show_passes_over_text_and_takes_labels_of_any_shape(tmp_path):
    sample = np.array(["a", "b"]), np.full((9, 9, 3), 100, np.uint8)
    assert sk.CachedDataset([sample]).show().getpixel((70, 70)) == (100, 100, 100)
    path = write_zip(tmp_path / "a.zip", images(["猫.png"]))
    points = sk.ImageDataset(path, labels=np.array([[[0.5, 1], [2, 3]]]))
    assert ">0.5, 1, 2, 3<" in points.show()._repr_html_()
