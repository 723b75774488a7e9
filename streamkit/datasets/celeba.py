"""CelebA as torchvision gives it, read straight from its zip."""

import io
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.transforms import Compose

from streamkit.datasets.image import ImageDataset
from streamkit.datasets.labels import Catalog, examples
from streamkit.decode.image import ImageOptions
from streamkit.errors import DownloadError, LabelError, SourceError
from streamkit.sources import locate
from streamkit.sources.names import Names
from streamkit.sources.source import Source
from streamkit.units import Size

_DRIVE = "https://drive.google.com/uc?id="
_KAGGLE = "https://www.kaggle.com/datasets/jessicali9530/celeba-dataset"
_SPLITS = {"train": 0, "valid": 1, "test": 2, "all": None}


class _File(NamedTuple):
    name: str
    drive_id: str
    md5: str
    columns: int = 0


_IMAGES = _File(
    "img_align_celeba.zip", "0B7EVK8r0v71pZjFTYXZWM3FlRnM", "00d2c5bc6d35e252742224ab0c1e8fcb"
)
_TABLES = {
    "attr": _File(
        "list_attr_celeba.txt",
        "0B7EVK8r0v71pblRyaVFSWGxPY0U",
        "75e246fa4810816ffd6ee81facbd244c",
        40,
    ),
    "identity": _File(
        "identity_CelebA.txt",
        "1_ee_0u7vcNLOfNLegJRHmolfH5ICW-XS",
        "32bd1bd63d3c78cd57e08160ec5ed1e2",
        1,
    ),
    "bbox": _File(
        "list_bbox_celeba.txt",
        "0B7EVK8r0v71pbThiMVRxWXZ4dU0",
        "00566efa6fedff7a56946cd1c10f1c16",
        4,
    ),
    "landmarks": _File(
        "list_landmarks_align_celeba.txt",
        "0B7EVK8r0v71pd0FJY3Blby1HUTQ",
        "cc24ecafdb5b50baae59b03474781f8c",
        10,
    ),
    "split": _File(
        "list_eval_partition.txt",
        "0B7EVK8r0v71pY0NSMzRuSXJEVkk",
        "d32c9cbf5e040fd4025c592c306e6668",
        1,
    ),
}


class _Table(NamedTuple):
    files: np.ndarray  # of bytes
    values: np.ndarray
    header: list[str]


class CelebA(ImageDataset):
    """A replacement for ``torchvision.datasets.CelebA`` that extracts nothing.

    It has the same arguments, samples and attributes (``filename``, ``attr``, ``attr_names``,
    ``identity``, ``bbox``, ``landmarks_align``), and the members of `ImageDataset`.

    Args:
        root: The folder that holds ``celeba/img_align_celeba.zip`` or its extracted folder, with
            the annotation files beside it. Kaggle's copy works too, as a folder or as its zip.
        split: ``"train"``, ``"valid"``, ``"test"`` or ``"all"``.
        target_type: ``"attr"``, ``"identity"``, ``"bbox"``, ``"landmarks"``, or a list of these.
            Only the annotation files for these are needed.
        download: First fetch the needed files that are missing.

    Example::

        faces = sk.CelebA("data", transform=transform, download=True)
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        split: str = "train",
        target_type: str | Sequence[str] = "attr",
        transform: Callable[..., Any] | None = None,
        target_transform: Callable[[Any], Any] | None = None,
        download: bool = False,
        *,
        size: int | None = None,
        cache: bool | Size = True,
        on_error: str = "raise",
        max_skipped: int | None = None,
    ) -> None:
        self.root, self.split = os.path.expanduser(root), split
        self.target_type = [target_type] if isinstance(target_type, str) else list(target_type)
        if split.lower() not in _SPLITS:
            raise ValueError(f"split must be one of {list(_SPLITS)}, not {split!r}.")
        kinds = list(_TABLES)[:-1]
        if unknown := [kind for kind in self.target_type if kind not in kinds]:
            raise ValueError(f"target_type must be among {kinds}, not {unknown[0]!r}.")
        if target_transform is not None and not self.target_type:
            raise RuntimeError("target_transform was given, but target_type is empty.")
        part = _SPLITS[split.lower()]
        if download:
            _download(self.root, [*self.target_type, *["split"] * (part is not None)])
        source, self._home = _find_images(self.root)
        self._tables: dict[str, _Table] = {}
        members, self._filenames = self._pick(source, part)
        keys = Names.of(name.decode() for name in self._filenames)
        catalog = Catalog.unlabelled(keys)
        for kind in self.target_type[::-1]:  # so that the first one gives `targets`
            values = self._table(kind).values
            names = self._table(kind).header if kind == "attr" else []
            catalog = Catalog(
                keys, values[:, 0].astype(np.int64) if kind == "identity" else values, names
            )
        options = ImageOptions(size, exif=False)
        self._setup(source, members, catalog, options, cache, on_error, max_skipped)
        self.target_transform = target_transform
        self._set_transform(transform)

    @staticmethod
    def download(root: str | os.PathLike[str]) -> Path:
        """Fetch and verify the files that ``root/celeba`` lacks, and return that folder.

        Example: ``sk.CelebA.download("data")``.
        """
        return _download(os.path.expanduser(root), list(_TABLES))

    @property
    def filename(self) -> Names:
        """The images' names. Example: ``faces.filename[0] == "000001.jpg"``."""
        return self.keys

    @property
    def attr_names(self) -> list[str]:
        """The 40 attributes. Example: ``faces.attr_names.index("Smiling")``."""
        return self._table("attr").header

    @property
    def attr(self) -> torch.Tensor:
        """0 or 1 for each image and attribute. Example: ``faces.attr[:, 31].sum()``."""
        return self._values("attr", self._rows)

    @property
    def identity(self) -> torch.Tensor:
        """The person in each image. Example: ``sk.folds(faces, groups=faces.identity)``."""
        return self._values("identity", self._rows)

    @property
    def bbox(self) -> torch.Tensor:
        """Each face's box in the *uncropped* photograph. Example: ``faces.bbox[0]``."""
        return self._values("bbox", self._rows)

    @property
    def landmarks_align(self) -> torch.Tensor:
        """Eyes, nose and mouth corners. Example: ``faces.landmarks_align[0].view(5, 2)``."""
        return self._values("landmarks", self._rows)

    def _default_transform(self) -> Any:
        return Compose([])  # torchvision gives the PIL image

    def _values(self, kind: str, rows: Any) -> torch.Tensor:
        return torch.from_numpy(self._table(kind).values[rows].astype(np.int64))

    def _target(self, row: Any) -> Any:
        targets = self._batch_targets(row)
        return tuple(targets) if isinstance(targets, list) else targets

    def _batch_targets(self, rows: Any) -> Any:
        targets = [self._values(kind, rows) for kind in self.target_type]
        targets = [
            t[..., 0] if k == "identity" else t
            for k, t in zip(self.target_type, targets, strict=True)
        ]
        return targets[0] if len(targets) == 1 else targets or None

    def _pick(self, source: Source, part: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The positions and names of this split's images. A subset of the images is fine."""
        names = np.array([name.rpartition("/")[2].encode() for name in source.names])
        members = np.flatnonzero(np.char.endswith(names, b".jpg"))
        self._filenames = names[members]
        if part is not None:
            listed = _read_table(self._home, "split")
            wanted = listed.files[listed.values[:, 0] == part]
            members = members[np.isin(self._filenames, wanted)]
            if absent := len(wanted) - len(members):
                warnings.warn(
                    f"{source._location} lacks {absent:,} of the {len(wanted):,} images of this "
                    "split, so they are left out.",
                    stacklevel=3,
                )
        return members, names[members]

    def _table(self, kind: str) -> _Table:
        """One annotation file, read on first use, with its rows matched to the images by name."""
        if kind not in self._tables:
            files, values, header = _read_table(self._home, kind)
            order = np.argsort(files)
            rows = order[np.searchsorted(files, self._filenames, sorter=order) % len(files)]
            if len(unlisted := self._filenames[files[rows] != self._filenames]):
                shown = examples(unlisted.astype(str).tolist())
                raise LabelError(
                    f"{_TABLES[kind].name} has no row for {shown}. "
                    "Delete the file and call sk.CelebA.download(root)."
                )
            values = (values[rows] > 0).astype(np.int8) if kind == "attr" else values[rows]
            self._tables[kind] = _Table(self._filenames, values, header)
        return self._tables[kind]


def _find_images(root: str) -> tuple[Source, str]:
    """The images, and the folder or archive in which the annotations lie."""
    if "://" in root or os.path.isfile(root):
        return locate.open(root)._under("img_align_celeba"), root
    for home in (os.path.join(root, "celeba"), root):
        for name in (_IMAGES.name, "img_align_celeba"):
            if os.path.exists(path := os.path.join(home, name)):
                return locate.open(path), home
    raise SourceError(
        f"There is no {_IMAGES.name} or img_align_celeba folder in {root} or {root}/celeba. "
        "Pass download=True, or put your copy there."
    )


def _read_table(home: str, kind: str) -> _Table:
    file = _TABLES[kind]
    for name in (file.name, file.name.replace(".txt", ".csv")):
        if os.path.isdir(home):
            if os.path.exists(path := os.path.join(home, name)):
                return _parse(Path(path).read_bytes(), path, file.columns)
        elif (archive := locate.open(home))._find(name) >= 0:
            return _parse(archive.read(name), f"{archive._location}/{name}", file.columns)
    raise SourceError(
        f"{home} has no {file.name}, which {kind!r} needs. Pass download=True, or put the file "
        "there. Kaggle's copy has no identities."
    )


def _parse(data: bytes, path: str, columns: int) -> _Table:
    """Rows of a file name and integers, perhaps below a count and a header."""
    text = io.BytesIO(data.replace(b",", b" ") if b"," in data[:2000] else data)
    header: list[str] = []
    for _ in range(2):
        start, line = text.tell(), text.readline()
        if b".jpg" in line:
            text.seek(start)
            break
        header = line.decode(errors="replace").split()[-columns:]
    row = np.dtype([("file", "S32"), ("values", "i1" if columns == 40 else "i4", (columns,))])
    try:
        rows = np.loadtxt(text, row, ndmin=1)
        if not len(rows):
            raise ValueError("it has no rows")
    except ValueError as error:
        raise LabelError(
            f"{path} is not a CelebA annotation file ({str(error)[:200]}). It may be an error "
            "page: delete it and call sk.CelebA.download(root)."
        ) from None
    return _Table(rows["file"], rows["values"], header)


def _download(root: str, kinds: list[str]) -> Path:
    from streamkit.downloads.download import download

    home = Path(root, "celeba")
    if "://" in root or os.path.isfile(root):
        return Path(root)
    if not home.exists() and any(Path(root).glob("img_align_celeba*")):
        home = Path(root)
    for file in (*(_TABLES[kind] for kind in kinds), _IMAGES):
        forms = (file.name, file.name.replace(".txt", ".csv").removesuffix(".zip"))
        if any((home / name).exists() for name in forms):
            continue
        try:
            download(_DRIVE + file.drive_id, home / file.name, checksum=f"md5:{file.md5}")
        except DownloadError as error:
            raise DownloadError(
                f"{error}\nCelebA's Drive files often exceed their quota. Other routes:\n"
                f"  - Kaggle's copy: sk.CelebA(sk.download({_KAGGLE!r}, 'data/'))\n"
                f"  - Open {_DRIVE}{file.drive_id} in a browser, copy the file to your own Drive, "
                f"and put it at {home / file.name}\n"
                "  - Try again tomorrow. What was fetched is kept."
            ) from None
    return home
