"""Serving clicks on our own buttons while a cell is running.

A kernel queues a click behind the running cell, unless the front end sends it to a subshell, which
JupyterLab does not do by default. This takes ours out of the queue and leaves everything else in
order. It relies on private attributes of ipykernel 6 and 7, so it does nothing where they are
missing, and clicks then wait for the cell to end.
"""
# ruff: noqa: SLF001

import json
import threading
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from streamkit.memory import ipython

if TYPE_CHECKING:
    from ipywidgets import Button

# Ipykernel's kernel, whose attributes differ between versions, and one message as it arrives.
Kernel = Any
Frames = list[object]


def serve(comm_ids: Collection[str]) -> None:
    """Handle the clicks that are waiting for these buttons."""
    kernel = getattr(ipython.shell(), "kernel", None)
    if kernel is None or threading.current_thread() is not threading.main_thread():
        return
    try:
        clicks = (_from_queue if hasattr(kernel, "msg_queue") else _from_stream)(kernel, comm_ids)
    except AttributeError:  # a kernel that is built differently
        return
    for raw in clicks:
        identities, frames = kernel.session.feed_identities(raw, copy=False)
        try:
            message = kernel.session.deserialize(frames, content=True, copy=False)
        except ValueError:  # a bad signature, which the kernel would drop too
            continue
        kernel.comm_manager.comm_msg(None, identities, message)


def allow_subshells(button: "Button") -> None:
    """Ipykernel 7.4 would send a click back to the busy shell that made the button."""
    if hasattr(button.comm, "_reply_subshell_for"):
        button.comm._reply_subshell_for = lambda data, chosen: chosen


def _from_queue(kernel: Kernel, comm_ids: Collection[str]) -> list[Frames]:
    """Ipykernel 6 moves messages from its socket to a queue of (number, handler, arguments)."""
    import zmq

    queue = kernel.msg_queue._queue
    kernel.shell_stream.flush(zmq.POLLIN)
    ours = [item for item in queue if item[2] and _is_click(kernel, item[2][0], comm_ids)]
    for item in ours:
        queue.remove(item)
    return [item[2][0] for item in ours]


def _from_stream(kernel: Kernel, comm_ids: Collection[str]) -> list[Frames]:
    """Ipykernel 7 makes a task of each message. The tasks take turns once the cell has ended."""
    import zmq

    stream = kernel.shell_channel_thread.manager.get_shell_channel_to_subshell_pair(None).to_stream
    schedule, ours = stream._recv_callback, list[Frames]()

    def sort(raw: Frames) -> object:
        if not _is_click(kernel, raw, comm_ids):
            return schedule(raw)
        ours.append(raw)
        return None

    stream._recv_callback = sort
    try:
        stream.flush(zmq.POLLIN)
    finally:
        stream._recv_callback = schedule
    return ours


def _is_click(kernel: Kernel, raw: Frames, comm_ids: Collection[str]) -> bool:
    """Look at a message without deserialising it, which can be done only once."""
    try:
        _, frames = kernel.session.feed_identities(raw, copy=False)
        if json.loads(frames[1].bytes)["msg_type"] != "comm_msg":
            return False
        content = json.loads(frames[4].bytes)
        return bool(content["comm_id"] in comm_ids and content["data"]["method"] == "custom")
    except (ValueError, LookupError, TypeError, AttributeError):
        return False
