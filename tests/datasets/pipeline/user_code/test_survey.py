"""An edit to anything that a class reads shows in the very next pass."""

import pickle
import sys
import types

import numpy as np
import pytest

import streamkit as sk
from streamkit.datasets.pipeline.user_code.survey import Survey
from tests.datasets.pipeline.user_code.classes import Own

COUNT = 400  # so many that making a few again would not find the edit


def last_of_a_pass(data):
    return next(iter(sk.Loader(data, COUNT, num_workers=0)))[-1].item()


def assert_follows(plain, edit):
    data = sk.CachedDataset(plain)
    before = last_of_a_pass(data)
    assert last_of_a_pass(data) == before and data.stats.hits >= COUNT
    edit()
    assert last_of_a_pass(data) == plain[COUNT - 1] != before


def test_a_set():
    flagged = {0}
    assert_follows(Own(lambda _, i: i in flagged, COUNT), lambda: flagged.add(COUNT - 1))


@pytest.mark.parametrize("kind", [staticmethod, classmethod, property])
def test_what_a_decorated_method_reads(kind):
    labels = [0] * COUNT

    class Labelled(Own):
        table = kind(lambda *_: labels)

    plain = Labelled(lambda s, i: (s.table if kind is property else s.table())[i], COUNT)
    assert_follows(plain, lambda: labels.insert(-1, 1))


def test_the_owner_of_a_bound_method():
    plain = Own(lambda s, i: s.label_of(i), COUNT, label_of=(table := Table()).label_of)
    assert_follows(plain, lambda: table.labels.insert(-1, 1))


class Table:
    def __init__(self):
        self.labels = [0] * COUNT

    def label_of(self, index):
        return self.labels[index]


def test_a_module_of_settings(tmp_path, monkeypatch):
    config = types.ModuleType("config")
    config.__file__, config.FLAGGED = str(tmp_path / "config.py"), 0
    monkeypatch.setitem(sys.modules, "config", config)
    plain = Own(lambda _, i: i == config.FLAGGED, COUNT)
    assert_follows(plain, lambda: setattr(config, "FLAGGED", COUNT - 1))


def test_what_a_cached_function_reads():
    labels = [0] * COUNT
    label_of = sk.cached(lambda index: labels[index])
    assert_follows(Own(lambda _, i: label_of(np.int64(i)), COUNT), lambda: labels.insert(-1, 1))


@pytest.mark.parametrize("mode", ["r+", "c"])
def test_a_mapped_array(tmp_path, mode):
    np.save(tmp_path / "labels.npy", np.zeros(COUNT))
    labels = np.load(tmp_path / "labels.npy", mmap_mode=mode)
    labels[0] = 1  # a second write to a page leaves the file's time as it is
    assert_follows(Own(lambda _, i: labels[i], COUNT), lambda: labels.put(-1, 1))


def test_a_large_transposed_array():
    rows = np.zeros((3000, COUNT)).T
    assert_follows(Own(lambda _, i: rows[i, 5], COUNT), lambda: rows[-1].put(5, 1))


@pytest.mark.parametrize("view", [np.transpose, np.flipud, lambda array: array[:, ::2]])
def test_only_the_values_of_an_array_count(view):
    array = np.arange(600.0 * 600).reshape(600, 600)
    same = [view(array), view(array).copy(), pickle.loads(pickle.dumps(view(array)))]
    assert len({Survey({"x": one}).parts["x"] for one in same}) == 1
    assert Survey({"x": array}).parts != Survey({"x": view(array)}).parts


def test_an_object_that_holds_itself():
    tree = {"table": Table()}
    tree["children"] = [{"parent": tree}]
    plain = Own(lambda _, i: tree["table"].labels[i], COUNT)
    assert_follows(plain, lambda: tree["table"].labels.insert(-1, 1))
