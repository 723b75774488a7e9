"""Running a script on several ranks."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path


def torchrun(script, count, folder):
    """What each rank wrote to ``folder/RANK.json``. `script` is a path from this folder."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [Path(__file__).parent / script, folder]
    environment = os.environ | {"STREAMKIT_MEMORY": "600MB", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(command, env=environment, timeout=200, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(count)]
