"""A worker process, for code that holds the GIL or draws from global generators.

Batches come back through a pipe, which would copy large arrays three times, so those come through a
mailbox of shared memory. That is a memfd, so the size of /dev/shm does not matter.
"""

import contextlib
import gc
import math
import multiprocessing
import os
import pickle
import signal
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from multiprocessing.context import BaseContext
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from numpy.typing import DTypeLike

from streamkit.datasets.pipeline.batching import PixelBatch
from streamkit.errors import MemoryBudgetError, StreamkitError
from streamkit.loading.collate import (
    fits_numpy,
    set_worker_info,
    stacking_into,
    torch_worker_module,
)
from streamkit.loading.makers import MadeBatch, Maker
from streamkit.loading.order.requests import BatchRequest
from streamkit.memory.budget import system
from streamkit.memory.budget.ledger import ledger
from streamkit.memory.budget.making import BatchAccount, charged_to, current_account
from streamkit.memory.budget.shared import SharedFile
from streamkit.memory.cache import codec
from streamkit.transforms.randomness import own_the_process, seed_globals
from streamkit.transforms.tail import Allocate, copy_into
from streamkit.util import stopwatch
from streamkit.util.concurrency import forking, stopping
from streamkit.util.text import format_size

WorkerInit = Callable[[int], None]

# Smaller tensors are as quick through the pipe, and larger ones would double what a worker holds.
_SMALLEST, _LARGEST = 256 << 10, 256 << 20
_MOST_ARRAYS = 8

# A pipe buffers each message whole, so large arrays go in pieces.
_PIECE = 1 << 20

# Which of the workers' warnings have been shown, since each new worker issues them again.
_shown: dict[str | tuple[str, type[Warning], int], int] = {}

# One of multiprocessing's contexts. Their common base class does not declare `Process`.
Context = Any


class WorkerIdentity(NamedTuple):
    """Who a worker process is, as torch's ``get_worker_info`` tells the user's code."""

    number: int
    among: int
    seed: int
    init: WorkerInit | None

    def take_on(self, dataset: object) -> None:
        """Become this worker, before anything is loaded."""
        if info := getattr(torch_worker_module(), "WorkerInfo", None):
            set_worker_info(
                info(id=self.number, num_workers=self.among, seed=self.seed, dataset=dataset)
            )
        seed_globals(self.seed)
        if self.init is not None:
            self.init(self.number)


def can_tell_workers_apart() -> bool:
    """Whether torch still has the private names behind ``get_worker_info``."""
    return all(hasattr(torch_worker_module(), name) for name in ("WorkerInfo", "_worker_info"))


class WorkerTraceback(Exception):
    """Where in a worker an exception was raised, as text."""


_Warning = tuple[str, type[Warning], str, int]


class _Reply(NamedTuple):
    """A `MadeBatch` or an exception, and the warnings that were issued on the way."""

    result: object
    warnings: list[_Warning]
    trace: str = ""
    laps: stopwatch.Laps | None = None


class _Inherited(NamedTuple):
    """What a forked worker has from the start. `pipe` is the other end of its own."""

    pipe: Connection
    maker: Maker | bytes
    identity: WorkerIdentity


def context_for(method: str | BaseContext | None) -> Context:
    """The multiprocessing context to use, without fixing the global start method."""
    if method is None or isinstance(method, str):
        default = multiprocessing.get_start_method(allow_none=True)
        return multiprocessing.get_context(
            method or default or multiprocessing.get_all_start_methods()[0]
        )
    return method


class Worker:
    """One process, which one thread at a time may ask for a batch."""

    def __init__(self, context: Context, maker: Maker | bytes, identity: WorkerIdentity) -> None:
        """Start the process. `maker` comes pickled unless the process is forked."""
        self._pipe, theirs = context.Pipe()
        # Not as arguments: starting would wait for ever to hand them to a process that has died.
        self._unsent = [maker, pickled(identity)] if isinstance(maker, bytes) else []
        self._may_lack_a_guard = bool(self._unsent)
        inherited = None if self._unsent else _Inherited(self._pipe, maker, identity)
        self._process = context.Process(target=_serve, args=(theirs, inherited), daemon=True)
        with warnings.catch_warnings():
            # Python warns of forking with threads, and a notebook kernel always has some.
            warnings.filterwarnings("ignore", "This process .* is multi-threaded")
            self._process.start()
        theirs.close()
        self._mapped: list[SharedFile] = []  # its mailbox, which is slow to map again
        self._owes_a_reply = False

    def make(self, allocate: Allocate, request: BatchRequest) -> MadeBatch:
        """Make a batch there, whose large arrays are copied into memory from `allocate`."""
        try:
            while self._unsent:
                self._pipe.send_bytes(self._unsent.pop(0))
            if self._owes_a_reply:  # to a pass that was stopped meanwhile
                self._await_reply()
                _receive(self._pipe)
            self._pipe.send((request, current_account()))
            self._owes_a_reply = True
            self._await_reply()
            arrived = time.perf_counter()
            self._owes_a_reply = False
            reply: _Reply = codec.decode(_receive(self._pipe))
        except (EOFError, OSError):
            stopping.check()
            raise self._death(request) from None
        self._may_lack_a_guard = False
        stopwatch.start({**(reply.laps or {}), stopwatch.TRANSFER: time.perf_counter() - arrived})
        for warning in reply.warnings:
            warnings.warn_explicit(*warning, registry=_shown)
        if isinstance(reply.result, BaseException):
            try:
                raise reply.result from WorkerTraceback(f"\n{reply.trace}")
            finally:
                del reply  # or the traceback would hold itself, and its frames, in a cycle
        assert isinstance(reply.result, MadeBatch)
        files: list[SharedFile] = []
        batch = _collected(reply.result.batch, allocate, files)
        self._mapped = files or self._mapped
        stopwatch.lap(stopwatch.TRANSFER)
        return reply.result._replace(batch=batch)

    def _await_reply(self) -> None:
        while not self._pipe.poll(stopping.GLANCE):
            stopping.check()
            # A process that the worker started may keep the pipe open after the worker has died.
            if not self._process.is_alive():
                raise EOFError

    def is_alive(self) -> bool:
        return bool(self._process.is_alive())

    def kill(self) -> None:
        """End the process. It holds nothing that needs saving, and its locks die with it."""
        self._process.kill()
        self._process.join()
        self._mapped = []

    def _death(self, request: BatchRequest) -> StreamkitError:
        self._process.join(5)
        code = self._process.exitcode
        what = f"Worker {self._process.pid}, loading samples {request.indices[:8].tolist()},"
        if code == -getattr(signal, "SIGKILL", 9):
            ram = system.ram()
            return MemoryBudgetError(
                f"{what} was killed (SIGKILL), which is how the system ends a process when RAM "
                f"runs out. {format_size(ram.available)} of {format_size(ram.limit)} is free now, "
                f"and the budget is {format_size(ledger().budget)}. Lower batch_size, num_workers "
                "or sk.configure(memory=...), then iterate again."
            )
        if code == 1 and self._may_lack_a_guard:
            return StreamkitError(
                f"Worker {self._process.pid} failed as it started. Unless it is forked, a worker "
                "first runs your script again, so the script's work must be under a guard: "
                'if __name__ == "__main__":. Add that, or pass num_workers=0.'
            )
        how = f"exited with code {code}"
        with contextlib.suppress(ValueError):
            how = f"was ended by {signal.Signals(-(code or 0)).name}"
        return StreamkitError(f"{what} {how}. Pass num_workers=0 to run the same code here.")


def kill_all(workers: list[Worker]) -> None:
    while workers:
        workers.pop().kill()


def pickled(value: object) -> bytes:
    """Pickle by value, so that a notebook's lambdas and classes reach a spawned worker."""
    return bytes(cloudpickle.dumps(value))


def _serve(pipe: Connection, inherited: _Inherited | None) -> None:
    if inherited:
        inherited.pipe.close()  # or a send would wait for ever once the parent has been killed
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a handler that saves a checkpoint is not for us
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the loader decides what an interrupt means
    gc.freeze()  # collecting inherited objects would copy their pages, and run their finalizers
    forking.use_one_thread()  # more would spin, on cores that other workers need
    if torch.overrides.has_torch_function([torch.empty(0, device="cpu")]):  # a default device
        torch.set_default_device(None)  # a forked process cannot use its parent's GPU
    own_the_process()
    warned, mailbox = _collect_warnings(), _Mailbox()
    parent = multiprocessing.parent_process()
    assert parent is not None
    maker = None
    with contextlib.suppress(EOFError, OSError):
        pickles = [] if inherited else [pipe.recv_bytes(), pipe.recv_bytes()]
        while pipe in wait([pipe, parent.sentinel]):
            request, account = pipe.recv()
            try:
                maker = maker or _settle_in(inherited, pickles)
                stopwatch.start()
                made = _posted(maker, request, account, mailbox)
                stopwatch.lap(stopwatch.COLLATE)
                parts = codec.encode(_Reply(made, warned, laps=stopwatch.laps()))
                del made
            except stopping.Stopped as stopped:
                parts = codec.encode(_Reply(stopped, warned))
            except Exception as error:
                parts = codec.encode(_Reply(_portable(error), warned, traceback.format_exc()))
            warned.clear()
            _send(pipe, parts)
            del parts
    os._exit(0)


def _settle_in(inherited: _Inherited | None, pickles: list[bytes]) -> Maker:
    maker, identity = inherited[1:] if inherited else map(pickle.loads, pickles)
    assert isinstance(identity, WorkerIdentity) and not isinstance(maker, bytes | WorkerIdentity)
    identity.take_on(maker.dataset)
    pickles.clear()
    return maker if identity.init is None else maker.after_edits()


def _collect_warnings() -> list[_Warning]:
    """A list that gathers warnings to send back: a notebook does not show what a worker prints."""
    warned: list[_Warning] = []

    def collect(message: object, category: type[Warning], file: str, line: int, *_: object) -> None:
        warned.append((str(message), category, file, line))

    warnings.showwarning = collect  # type: ignore[assignment]
    return warned


def _posted(
    maker: Maker, request: BatchRequest, account: BatchAccount | None, mailbox: "_Mailbox"
) -> MadeBatch:
    mailbox.begin_batch()
    # The user's collate function might keep what it stacks.
    allocate = None if maker.user_collates else mailbox.allocate
    with charged_to(account), stacking_into(allocate):
        made = maker(request)
    made = made._replace(batch=mailbox.post(made.batch))
    system.reuse_heap(2 * mailbox.size)
    return made


class _Rebuilt:
    """Pickles as an exception whose constructor does not take its own ``args``."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> tuple[object, ...]:
        return _rebuild, (type(self._error), tuple(map(str, self._error.args)))


def _rebuild(kind: type[Exception], args: tuple[str, ...]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    return error


def _portable(error: Exception) -> object:
    with contextlib.suppress(Exception):
        if str(codec.decode(codec.encode(error))) == str(error):
            return error
    return _Rebuilt(error)


def _send(pipe: Connection, parts: list[memoryview]) -> None:
    pipe.send([len(part) for part in parts])
    for part in parts:
        for start in range(0, len(part), _PIECE):
            pipe.send_bytes(part[start : start + _PIECE])


def _receive(pipe: Connection) -> list[memoryview]:
    parts = [np.empty(length, np.uint8).data for length in pipe.recv()]
    for part in parts:
        for start in range(0, len(part), _PIECE):
            pipe.recv_bytes_into(part, start)
    return parts


@dataclass
class _Posted:
    """An array that lies in a worker's mailbox until its next batch."""

    file: SharedFile
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        values = self.file.numbers.view(self.dtype)[: math.prod(self.shape)]
        return values.reshape(self.shape)[rows]


class _Mailbox:
    """A worker's shared memory, used again for each batch to save faulting it in."""

    def __init__(self) -> None:
        self._files: list[SharedFile] = []
        self._posted: dict[int, _Posted] = {}  # of this batch, by address

    @property
    def size(self) -> int:
        return sum(file.numbers.nbytes for file in self._files)

    def begin_batch(self) -> None:
        self._posted.clear()

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Room for an array, which need not be copied again to be posted."""
        if not self._takes(math.prod(shape) * np.dtype(dtype).itemsize):
            return np.empty(shape, dtype)
        return self._room_for(shape, np.dtype(dtype))[:]

    def post(self, batch: object) -> object:
        """The batch, with each of its large arrays in the mailbox."""
        if not isinstance(batch, PixelBatch):
            return _in_plain_containers(batch, self._post_tensor)
        posted = self._room_for(batch.pixels.shape, np.dtype(np.uint8))
        copy_into(posted[:], batch.pixels)
        batch.pixels, batch.rest = posted, self.post(batch.rest)
        return batch

    def _post_tensor(self, value: object) -> object:
        if not fits_numpy(value):
            return value
        there = self._posted.get(value.data_ptr())
        array = value.numpy(force=True)
        is_alike = there and (there.shape, there.dtype) == (array.shape, array.dtype)
        if is_alike and value.is_contiguous():
            return there
        if not self._takes(array.nbytes) or not array.ndim:
            return value
        posted = self._room_for(array.shape, array.dtype)
        posted[:][...] = array
        return posted

    def _takes(self, size: int) -> bool:
        return _SMALLEST <= size <= _LARGEST and len(self._posted) < _MOST_ARRAYS

    def _room_for(self, shape: tuple[int, ...], dtype: np.dtype) -> _Posted:
        number, words = len(self._posted), -(-math.prod(shape) * dtype.itemsize // 8)
        if number == len(self._files) or len(self._files[number].numbers) < words:
            self._files[number : number + 1] = [SharedFile.create(words)]
        posted = _Posted(self._files[number], shape, dtype)
        self._posted[posted.file.numbers.ctypes.data] = posted
        return posted


def _collected(batch: object, allocate: Allocate, files: list[SharedFile]) -> object:
    """A posted batch with its tensors copied out. Its files are added to `files`, to stay mapped.

    8-bit images stay where they are, for their tail to read.
    """

    def copied(value: object) -> object:
        if not isinstance(value, _Posted):
            return value
        files.append(value.file)
        array = allocate(value.shape, value.dtype)
        array[...] = value[:]
        return torch.from_numpy(array)

    if not isinstance(batch, PixelBatch):
        return _in_plain_containers(batch, copied)
    assert isinstance(batch.pixels, _Posted)
    files.append(batch.pixels.file)
    batch.rest = _collected(batch.rest, allocate, files)
    return batch


def _in_plain_containers(value: object, change: Callable[[object], object]) -> object:
    """`change` applied within dicts, lists and tuples. A subclass may not take being rebuilt."""
    if type(value) is dict:
        return {key: _in_plain_containers(item, change) for key, item in value.items()}
    if type(value) is list or type(value) is tuple:
        return type(value)(_in_plain_containers(item, change) for item in value)
    return change(value)
