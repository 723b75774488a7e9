"""Fills a script's globals as notebooks do, and sets each size against what deleting gives."""

import io
import json

import matplotlib
import numpy as np
import pandas as pd
import torch
from PIL import Image

import streamkit as sk
from streamkit.memory import release
from streamkit.memory.leaks import variables

matplotlib.use("agg")
import matplotlib.pyplot as plt


def network(width=256):
    layers = [one for _ in range(6) for one in (torch.nn.Linear(width, width), torch.nn.ReLU())]
    return torch.nn.Sequential(*layers)


model = network()


def validated(batches, rows):
    return [model(torch.randn(rows, 256)).square().mean() for _ in range(batches)]


def trained():
    losses = []
    for _ in range(4000):
        losses += validated(1, 8)
        losses[-1].backward()
    return losses


def old_run():
    old = network(1024)
    optimizer = torch.optim.Adam(old.parameters())
    old(torch.ones(1, 1024)).sum().backward()
    optimizer.step()
    return [(old, optimizer)]


def figures():
    for _ in range(25):
        plt.figure(figsize=(8, 6)).add_subplot().plot(np.arange(50))
        plt.savefig(io.BytesIO())


def table():
    names = [f"images/train/{n:09}.jpg" for n in range(400_000)]
    columns = {"path": names, "old": pd.Series([name + "x" for name in names], dtype=object)}
    return pd.DataFrame({**columns, "score": np.random.rand(len(names))})


LEAKS = {
    "validation": lambda: validated(60, 256),
    "running_sum": lambda: sum(validated(300, 64)),
    "losses": trained,
    "numbers": lambda: np.random.rand(2_000_000).tolist(),
    "rows": lambda: np.random.rand(50_000, 40).tolist(),
    "repeats": lambda: ["cat", "dog"] * 4_000_000,
    "small_arrays": lambda: [np.ones(30) for _ in range(400_000)],
    "small_tensors": lambda: [torch.ones(10) for _ in range(200_000)],
    "views": lambda: [row for _ in range(300) for row in np.ones((64, 500))],
    "tensor_views": lambda: [row for _ in range(300) for row in torch.ones(64, 1000)],
    "one_among_many": lambda: [*(np.ones(2) for _ in range(9000)), np.ones(9_000_000), 1.5],
    "records": lambda: [{"id": f"sample-{n}", "score": n / 3} for n in range(500_000)],
    "pictures": lambda: [Image.new("RGB", (300, 200), "red") for _ in range(300)],
    "frame": table,
    "runs": old_run,
    "open matplotlib figures": figures,
}

torch.set_num_threads(1)  # on a busy machine, small steps in two threads take minutes
found = {}
for name, make in LEAKS.items():
    for _ in range(1 + (make is figures)):  # the first figures also load fonts
        plt.close("all")
        sk.release()
        globals()[name.replace(" ", "_")] = make()
    holder = next((one for one in sk.release().holders if one.name == name), None)
    place, before = release.scan_now().places.get(name), release.in_use()
    assert place and variables.delete(place), name
    found[name] = holder.ram, release.give_back(before).ram, holder.advice
print(json.dumps(found))
