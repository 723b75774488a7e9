import os

import pytest

from streamkit.util import files


@pytest.mark.parametrize("most", [0, 5, 1000, 10**6])
def test_parts_are_written_whole_though_the_system_writes_less(tmp_path, monkeypatch, most):
    parts = [memoryview(bytes([n % 251]) * (1 + n % 7)) for n in range(2500)]

    def short(fd, some, offset):
        return os.pwrite(fd, b"".join(some)[:most], offset)

    monkeypatch.setattr(os, "pwritev", short, raising=False)
    with open(tmp_path / "a", "w+b") as file:
        files.write_parts_at(file.fileno(), parts, 3)
    assert (tmp_path / "a").read_bytes() == bytes(3) + b"".join(parts)
