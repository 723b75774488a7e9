"""Serving clicks on our own buttons while a cell is running.

Ipykernel 6, which Colab and Kaggle run, queues a click behind the running cell. This takes ours out
of that queue and leaves everything else in order. It relies on private attributes, so it does
nothing where they are missing, and clicks then wait for the cell to end. Ipykernel 7 needs no help:
JupyterLab sends it clicks on another thread.
"""

import json
import sys
import threading
from collections.abc import Collection
from typing import Any

from streamkit.memory import ipython


def serve(comm_ids: Collection[str]) -> None:
    """Handle the messages that are waiting for these widgets."""
    if (kernel := _queueing_kernel()) is None:
        return
    import zmq

    kernel.shell_stream.flush(zmq.POLLIN)  # moves what has arrived into the queue
    queue = kernel.msg_queue._queue
    for item in list(queue):
        if found := _message_for(comm_ids, kernel, item):
            queue.remove(item)
            identities, frames = found
            try:
                message = kernel.session.deserialize(frames, content=True, copy=False)
            except ValueError:  # a bad signature, which the kernel would drop too
                continue
            kernel.comm_manager.comm_msg(kernel.shell_stream, identities, message)


def _queueing_kernel() -> Any:
    kernel = getattr(ipython.shell(), "kernel", None)
    version = getattr(sys.modules.get("ipykernel"), "version_info", (0,))
    usable = (
        version[0] == 6
        and threading.current_thread() is threading.main_thread()
        and hasattr(getattr(kernel, "msg_queue", None), "_queue")
        and hasattr(getattr(kernel, "shell_stream", None), "flush")
        and hasattr(kernel, "comm_manager")
    )
    return kernel if usable else None


def _message_for(comm_ids: Collection[str], kernel: Any, item: Any) -> tuple[Any, Any] | None:
    """Look at a queued message without deserialising it, which can be done only once."""
    try:
        _, _, (raw,) = item
        identities, frames = kernel.session.feed_identities(raw, copy=False)
        if json.loads(frames[1].bytes)["msg_type"] != "comm_msg":
            return None
        content = json.loads(frames[4].bytes)
        ours = content["comm_id"] in comm_ids and content["data"]["method"] == "custom"
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    return (identities, frames) if ours else None
