import functools
import gc
import json
import re
import subprocess
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import streamkit as sk
from streamkit.memory import release
from streamkit.memory.leaks import roots, variables, walk
from tests.kernels import ROOT, run_script

MB = 1 << 20


def block(megabytes):
    return np.ones(megabytes * MB, np.uint8)


def held():
    return {holder.name: round(holder.ram / MB) for holder in release.scan_now().holders}


@pytest.mark.slow
def test_sizes_are_within_a_quarter_of_what_deleting_gives_back():
    pytest.importorskip("matplotlib"), pytest.importorskip("pandas")
    command = [sys.executable, ROOT / "tests/memory/leaks/kinds.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    ratios = {name: round(size / freed, 2) for name, (size, freed, _) in found.items()}
    assert len(ratios) == 16 and all(0.75 <= one <= 1.25 for one in ratios.values()), ratios
    advised = {name for name, (*_, advice) in found.items() if "loss.item()" in advice}
    assert advised == {"validation", "running_sum", "losses"}
    assert ".tolist()" in found["numbers"][2] and "plt.close" in found["open matplotlib figures"][2]


def test_shared_storage_counts_once_and_goes_to_its_owner(space):
    whole = block(20)
    space.update(part=whole[:9], tensor=torch.from_numpy(whole[MB:]), whole=whole, both=[whole])
    del whole
    (holder,) = release.scan_now().holders
    assert (holder.name, holder.ram // MB) == ("whole", 20)
    assert holder.advice == "shared with both, part, tensor"


def test_a_graph_is_charged_to_its_list_and_weights_to_their_model(space):
    model = torch.nn.Sequential(torch.nn.Linear(2048, 2048), torch.nn.Tanh())
    model(torch.ones(1, 2048)).sum().backward()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    optimizer.step()
    losses = [model(torch.ones(256, 2048)).sum() for _ in range(3)]
    space.update(losses=losses, optimizer=optimizer, model=model)
    assert held() == {"model": 32, "optimizer": 16, "losses": 12}
    del space["model"], space["optimizer"], model, optimizer
    assert held() == {"losses": 44}


def test_nested_values_are_named_by_their_path_and_deleted_alone(space):
    space["history"] = {"train": [1.0], "val": [block(9)], 3: {"a": block(10), "b": block(5)}}
    space["run"] = types.SimpleNamespace(features=block(12), name="x")
    space["pieces"] = {"a": block(5), "b": block(6)}
    assert held() == {'history["val"]': 9, 'history[3]["a"]': 10, "run.features": 12, "pieces": 11}
    places = release.scan_now().places
    space["pieces"] = {"new": 1}
    assert [variables.delete(place) for place in places.values()].count(True) == 3
    assert list(space["history"]) == ["train", 3] and list(space["history"][3]) == ["b"]
    assert vars(space["run"]) == {"name": "x"} and space["pieces"] == {"new": 1}


def test_no_code_of_the_users_runs(space):
    ran = []

    def trap(*arguments, **named):
        ran.append(sys._getframe(1).f_code.co_name)
        return 1

    names = "repr", "len", "iter", "sizeof", "getattr", "getitem", "eq", "bool", "array_finalize"
    traps = {f"__{name}__": trap for name in names}
    traps |= {name: property(trap) for name in ("nbytes", "base", "grad", "values", "__class__")}

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments, **named):
            trap()
            return super().__torch_function__(*arguments, **named)

    class Slotted:
        __slots__ = ("data",)
        __dict__ = property(trap)

    plain, mapping, listing = (type("Odd", (base,), traps)() for base in (object, dict, list))
    plain.data, (slotted := Slotted()).data = block(9), block(10)
    dict.update(mapping, {"key": block(11)})
    list.extend(listing, [block(12), *map(float, range(50_000))])
    array = block(14).view(type("Odd", (np.ndarray,), traps))
    with torch.autograd.graph.saved_tensors_hooks(lambda one: one.detach(), trap):
        hooked = torch.ones(4 * MB, requires_grad=True).exp().sum()
    again = checkpoint(
        lambda x: x.sin() * trap(), torch.ones(9, requires_grad=True), use_reentrant=False
    )
    space.update(plain=plain, slotted=slotted, mapping=mapping, listing=listing, array=array)
    space.update(tensor=torch.ones(4 * MB).as_subclass(Watched), hooked=hooked, again=again)
    ran.clear()
    found = held()
    assert ran == [] and found.keys() == {
        *("plain.data", "slotted", 'mapping["key"]', "listing", "array", "tensor", "hooked")
    }


def test_a_scan_keeps_nothing_alive(space):
    def within_a_function():
        local = block(9)
        ref, report = weakref.ref(local), sk.release()
        del local
        return ref() is None, [holder.name for holder in report.holders]

    assert within_a_function() == (True, ["local in within_a_function()"])
    space["kept"] = [torch.ones(4 * MB, requires_grad=True).exp()]
    ref, found = weakref.ref(space["kept"][0]), release.scan_now()
    gc.disable()
    try:
        del space["kept"]
        assert found.holders and ref() is None
    finally:
        gc.enable()


def test_locals_of_running_functions_are_found_and_emptied_from_any_thread(space):
    def cross_validate():
        kept = [block(9)]
        with ThreadPoolExecutor() as pool:
            (place,) = train(pool.submit).places.values()
            assert (place.variable, place.can_be_deleted) == ("kept in cross_validate()", False)
            assert variables.is_in_use(place) and not variables.delete(place)
            assert pool.submit(variables.empty, place).result()
        return kept

    def train(submit):
        return submit(release.scan_now).result()

    assert cross_validate() == []


def test_a_scan_leaves_a_copy_of_the_locals_alone_and_keeps_no_frame(space):
    class Unhashable(type):
        def __eq__(cls, other):
            return cls is other

    def train(rate=0.1):
        config = locals()
        release.scan_now()
        return config

    def with_vars(rate):
        config = vars()
        release.scan_now()
        return config

    def with_options(options):
        config, kept = vars(options), block(9)
        return list(held()), config, len(kept)

    def look():
        local = block(1)
        roots.running_frames().clear()
        return weakref.ref(local)

    space["odd"] = Unhashable("Odd", (), {})
    assert train() == {"rate": 0.1}
    assert with_vars(1) == {"rate": 1}
    assert with_options(types.SimpleNamespace())[0] == ["kept in with_options()"]
    assert look()() is None


def test_a_scan_under_a_debugger_loses_no_local(space):
    def traced():
        local = 7
        return local

    def tracer(frame, *_):
        if frame.f_code is traced.__code__:
            release.scan_now()
            return tracer

    sys.settrace(tracer)
    try:
        assert traced() == 7
    finally:
        sys.settrace(None)


def test_what_a_class_keeps_is_named_and_emptied(space):
    class Pets:
        seen = {"a": block(5), "b": block(5)}

        @functools.cache  # noqa: B019
        def load(self, size):
            return block(size)

        @staticmethod
        @functools.lru_cache(4)
        def read(size):
            return block(size)

    Pets().load(11), Pets.read(12)
    assert held() == {"Pets.seen": 10, "Pets.load": 11, "Pets.read": 12}
    found = release.scan_now()
    assert "@sk.cached" in found.holders[0].advice
    assert all(map(variables.empty, found.places.values()))
    assert held() == {}


def test_a_name_is_in_use_if_any_function_of_the_users_has_it(space):
    exec("def note(loss):\n    return [logged.append(one) for one in loss]", space)
    space.update(logged=[block(9)], forgotten=[block(10)])
    places = release.scan_now().places
    assert [name for name in places if variables.is_in_use(places[name])] == ["logged"]


def test_workers_are_charged_what_they_add_and_not_what_they_inherit():
    code = """
        import json, subprocess, time, numpy as np, torch, streamkit as sk
        from tests.data import Made
        inherited, cache = np.ones(900 << 20, np.uint8), {}
        data = Made(16, lambda index: len(cache.setdefault(index, np.ones(15 << 20, np.uint8))))
        not_forked = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        loader = torch.utils.data.DataLoader(data, 4, num_workers=2, persistent_workers=True)
        list(loader)
        try:
            with sk.guard(limit="1MB"):
                for _ in range(600):
                    time.sleep(0.1)
        except sk.MemoryBudgetError as error:
            print(json.dumps(str(error)))
    """
    size, advice = re.search(
        r"worker processes \(processes, (\d+) MiB; (.*)", run_script(code)
    ).groups()
    assert 230 < int(size) < 400
    assert "cache in the Dataset" in advice and "Python lists" in advice


@pytest.mark.parametrize("shape", [(1, 600_000), (2000, 300), (1, 85, 85, 85), (40, 7, 7, 7, 7, 7)])
def test_the_work_is_bounded_however_objects_are_nested(shape):
    values = {f"v{n}": np.random.rand(*shape[1:]).tolist() for n in range(shape[0])}
    scanner = walk._Walk(dict.fromkeys(values, ""))
    total = sum(account.ram for account in scanner.run(values, True))
    assert scanner._visits < 1.3 * walk._VISITS and 38 <= total / np.prod(shape) <= 55


def test_growth_is_since_the_previous_release(space):
    space.update(steady=block(9), rising=[block(4)], falling=[block(10), block(5)])
    sk.release()
    space["rising"].append(block(6)), space["falling"].pop()
    space["new"] = block(8)
    report = sk.release()
    growth = {holder.name: round(holder.growth / MB) for holder in report.holders}
    assert growth == {"steady": 0, "rising": 6, "falling": -5, "new": 8}
    assert "rising (list, 10.0 MiB, up 6.00 MiB)" in repr(report)


def test_what_no_variable_holds_is_shown_as_such(space):
    before = sk.release()._unexplained.ram
    space["named"], space["__hidden"] = block(60), block(100)
    report = sk.release()
    assert 90 < (report._unexplained.ram - before) / MB < 110 and "In no variable:" in repr(report)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_graphs_on_a_gpu(space):
    space["model"] = model = torch.nn.Linear(2048, 2048).cuda()
    before = torch.cuda.memory_allocated()
    space["losses"] = [model(torch.ones(4096, 2048).cuda()).tanh().sum() for _ in range(20)]
    grown = torch.cuda.memory_allocated() - before
    holder = sk.release().holders[0]
    assert holder.name == "losses" and holder.gpu == pytest.approx(grown, rel=0.25)


def test_sparse_tensors_count_with_their_indices(space):
    dense = torch.ones(1024, 1024)
    space.update(coo=dense.to_sparse(), csr=dense.to_sparse_csr(), csc=dense.to_sparse_csc())
    space.update(meta=torch.ones(99 * MB, device="meta"))
    del dense
    sizes = held()
    assert sizes.keys() == {"coo", "csr", "csc"} and sizes["coo"] == 20
    for name, indices in (("csr", space["csr"].col_indices), ("csc", space["csc"].row_indices)):
        assert sizes[name] == 4 + indices().untyped_storage().nbytes() // MB


def test_arrow_data_counts_with_its_dictionaries(space):
    pa = pytest.importorskip("pyarrow")
    numbers = pa.array(np.arange(MB))
    space.update(coded=numbers.dictionary_encode())
    space.update(table=pa.table({"a": numbers.cast("float64"), "b": numbers.cast("int32")}))
    del numbers
    assert held() == {"coded": 12, "table": 12}


def test_one_array_among_millions_of_numbers_is_found(space):
    space["mixed"] = [0] * (2 * MB)
    space["mixed"][777] = block(40)
    assert held() == {"mixed": 56}
