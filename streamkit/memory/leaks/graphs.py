"""What an autograd graph keeps: its nodes, the tensors saved for backward, and its leaves."""

import contextlib
import functools
import gc
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from streamkit.memory.leaks import contents, sampling
from streamkit.memory.leaks.contents import Buffer

# A node of torch's, whose attributes depend on its operation.
Node = Any

_MOST_GRAPHS = 8
_MOST_NODES = 25_000
_LONGEST_SUM = 200_000


class Kept(NamedTuple):
    """`buffers` has each buffer with the number of its like that it stands for."""

    nodes: float
    buffers: list[tuple[Buffer, float]]


class GraphWalk:
    """For one scan, in which no node counts twice."""

    def __init__(self) -> None:
        self._seen: dict[int, Node] = {}  # it holds them, so that no id is used again

    def kept_by(self, graphs: list[tuple[Node, float]]) -> Kept:
        """Each graph comes with the number that it stands for."""
        terms = [
            (term, weight) for root, weight in _a_few(graphs) for term in _terms_of_a_sum(root)
        ]
        nodes, found = 0.0, dict[tuple[bool, int], tuple[Buffer, float]]()
        for root, weight in _a_few(terms):
            own: dict[tuple[bool, int], tuple[Buffer, float]] = {}
            for node in self._nodes(root):
                nodes += weight * _node_bytes()
                for buffer, is_leaf in _buffers_of(node):
                    if is_leaf or (buffer.on_gpu, buffer.address) not in own:
                        own[buffer.on_gpu, buffer.address] = buffer, 1 if is_leaf else weight
            # What two graphs of the few share, all probably do.
            found |= {key: (one[0], 1) if key in found else one for key, one in own.items()}
        return Kept(nodes, list(found.values()))

    def _nodes(self, root: Node) -> Iterator[Node]:
        pending = [root]
        while pending and len(self._seen) < _MOST_NODES:
            if (node := pending.pop()) is not None and id(node) not in self._seen:
                self._seen[id(node)] = node
                pending += [following for following, _ in node.next_functions]
                yield node


@functools.cache
def _node_bytes() -> int:
    """With its share of the heap that it keeps from the system. Measured on 2.6, 2.11 and 2.14."""
    return 2100 if sys.modules["torch"].__version__ < "2.12" else 950


def _a_few(graphs: list[tuple[Node, float]]) -> list[tuple[Node, float]]:
    if len(graphs) <= _MOST_GRAPHS:
        return graphs
    picked = sampling.pick(np.array([weight for _, weight in graphs]), _MOST_GRAPHS)
    return [(graphs[at][0], graphs[at][1] * more) for at, more in zip(*picked, strict=True)]


def _terms_of_a_sum(root: Node) -> list[Node]:
    """``total += loss`` makes one graph of many that are alike, of which a few will do."""
    terms: list[Node] = []
    node = root
    while type(node).__name__ == "AddBackward0" and len(terms) < _LONGEST_SUM:
        (node, _), (term, _) = node.next_functions
        terms.append(term)
    return [*terms, node] if len(terms) > 4 * _MOST_GRAPHS else [root]


def _buffers_of(node: Node) -> Iterator[tuple[Buffer, bool]]:
    """Each with whether it is a leaf's, such as a weight of a model that is otherwise gone."""
    is_leaf = type(node).__name__ == "AccumulateGrad"
    tensors = [node.variable, node.variable.grad] if is_leaf else _saved_by(node)
    for tensor in tensors:
        if contents.is_tensor(type(tensor)):
            with contextlib.suppress(RuntimeError):  # a kind of tensor that has no storage
                yield from ((buffer, is_leaf) for buffer in contents.of_tensor(tensor))


def _saved_by(node: Node) -> list[object]:
    """In their raw form: unpacking would run the user's hooks, or recompute a checkpoint."""
    saved: list[object] = []
    for name in _raw_attributes(node.__class__):
        with contextlib.suppress(RuntimeError):  # backward has freed them
            raw = _as_list(getattr(node, name))
            if all(hasattr(one, "data") for one in raw):
                saved += [one.data for one in raw]
            else:
                saved += _as_list(_unpacked_unless_hooked(node, name.removeprefix("_raw")))
    return [*saved, *getattr(node, "__dict__", {}).values()]


def _as_list(found: Any) -> list[Any]:
    return list(found) if type(found) is tuple else [found]


def _unpacked_unless_hooked(node: Node, name: str) -> object:
    """For an older torch, which shows no raw tensor. A hook is stopped before its first line."""

    def refuse_calls(frame: FrameType, event: str, argument: object) -> None:
        if event == "call":
            raise RuntimeError("A saved tensor has a hook.")

    if sys.getprofile() is not None:  # someone's profiler, which could not be put back
        return None
    was_collecting = gc.isenabled()
    gc.disable()  # or a finalizer could be refused too
    sys.setprofile(refuse_calls)
    try:
        return getattr(node, name)
    finally:
        sys.setprofile(None)
        if was_collecting:
            gc.enable()


@functools.lru_cache(maxsize=256)
def _raw_attributes(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
