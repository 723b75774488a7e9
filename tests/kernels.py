"""Running code in a real Jupyter kernel, or in a fresh interpreter."""

import contextlib
import json
import subprocess
import sys
import textwrap
from pathlib import Path

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

ROOT = Path(__file__).parent.parent


class Kernel:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, timeout=120):
        """What the cell printed, with its error's name and text if it raised one."""
        output = []

        def collect(message):
            content = message["content"]
            if message["msg_type"] == "stream" and content["name"] == "stdout":
                output.append(content["text"])
            elif message["msg_type"] == "error":
                output.append(f"{content['ename']}: {content['evalue']}")

        self.client.execute_interactive(
            textwrap.dedent(code), output_hook=collect, timeout=timeout, stop_on_error=False
        )
        return "".join(output).strip()

    def start(self, code):
        """Return once the cell is running."""
        sent = self.client.execute(f"print(end='started', flush=True)\n{textwrap.dedent(code)}")
        while True:
            message = self.client.get_iopub_msg(timeout=60)
            if message["msg_type"] == "stream" and message["parent_header"]["msg_id"] == sent:
                return


@contextlib.contextmanager
def kernel(python=sys.executable):
    manager = KernelManager()
    argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager._kernel_spec = KernelSpec(argv=argv, language="python", display_name="test")
    manager.start_kernel(cwd=ROOT)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=60)
        yield Kernel(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def run_script(code, *args, timeout=200):
    """Run code in a new process, and parse the JSON on the last line that it prints."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=timeout)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])
