"""Writing the same files as a folder and as each kind of archive."""

import io
import random
import tarfile
import zipfile

ZIPS = {
    "stored": zipfile.ZIP_STORED,
    "deflated": zipfile.ZIP_DEFLATED,
    "bzip2": zipfile.ZIP_BZIP2,
    "lzma": zipfile.ZIP_LZMA,
}
TARS = {"tar": "w", "tar.gz": "w:gz", "tar.bz2": "w:bz2", "tar.xz": "w:xz"}
KINDS = ["folder", *ZIPS, *TARS]


def write(path, kind, files, **options):
    """`files` is a dict, or pairs, of name and bytes."""
    pairs = files.items() if isinstance(files, dict) else files
    if kind == "folder":
        for name, data in pairs:
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)
    elif kind in ZIPS:
        with zipfile.ZipFile(path, "w", ZIPS[kind]) as archive:
            for name, data in pairs:
                archive.writestr(name, data)
    else:
        with tarfile.open(path, TARS[kind], **options) as archive:
            for name, data in pairs:
                info = tarfile.TarInfo(name)
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return path


def noise(count, size=2000, seed=0):
    rng = random.Random(seed)
    return {f"{i % 3}/{i:03}.bin": rng.randbytes(size) for i in range(count)}


def contents(source):
    return {name: source.read(name) for name in source.names}


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)
