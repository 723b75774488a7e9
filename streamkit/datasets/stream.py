"""Samples made of several files."""

from collections.abc import Callable, Mapping

from streamkit.datasets.base import BaseDataset, cache_policy
from streamkit.errors import LabelError
from streamkit.pipeline.cached_stage import Origin
from streamkit.pipeline.pipeline import Pipeline
from streamkit.pipeline.skipping import FaultPolicy
from streamkit.records.fields import Field
from streamkit.records.joined import JoinedRecords
from streamkit.records.matching import Matched
from streamkit.records.split_folders import find_split
from streamkit.settings import Size
from streamkit.sources.locate import Location, open_files
from streamkit.tables.catalog import Classes
from streamkit.tables.finding import TableSource
from streamkit.tables.joining import TargetColumns
from streamkit.transforms.plan import PlanOptions
from streamkit.transforms.step import Transform


class StreamDataset(BaseDataset):
    """Dicts of decoded files that share a key, with the table's columns and ``"key"``.

    Args:
        source: A `Source`, or anything that `sk.open` takes.
        fields: Each field's name, with a pattern or a `Field`.
        table: A path or DataFrame with a row for each sample, in the order wanted.
        key: The table's column of ids. Default: the one that matches the files.
        prepare: A deterministic function of the sample. Its result is cached.
        transform: Runs on every read, on the whole sample, so that image and mask stay aligned:
            torchvision v2, albumentations, MONAI or a function.
        target: A column, several, or a function of the key. It gives `targets`, `classes` and each
            sample's ``"target"``.
        classes: The class names in label order, to number several splits alike.
        drop_unmatched: Drop table rows that have no file or no label, instead of raising.
        group_rows: Allow several rows for one id. Each column is then a list.
        exif: Turn images and masks upright by their EXIF tags.
        cache_key: Keep what `prepare` gives on disk, under this name, across restarts. Change it
            whenever `prepare` changes; a change of the files or the table is noticed.
        cache: False for no cache, or a cap on its RAM such as ``"500MB"``.
        on_error: ``"skip"`` passes over samples with a file that cannot be decoded.
        max_skipped: How many may be skipped. Default: 1% of the samples, and at least 100.
        fast: Allow other pixel arithmetic, such as OpenCV's, with the same random choices.
        split: One of folders such as ``train/`` and ``val/``, within which the patterns match.
        encoding: The table's, where it is not UTF-8 or UTF-16.

    Example::

        fields = {"image": "images/{key}.jpg", "mask": sk.Field("masks/{key}.png", decode="mask")}
        sample = sk.StreamDataset("cars.zip", fields)[0]
    """

    def __init__(
        self,
        source: Location,
        fields: Mapping[str, str | Field],
        *,
        table: "TableSource | None" = None,
        key: str | None = None,
        prepare: Transform = None,
        transform: Transform = None,
        target: TargetColumns | Callable[[str], object] = None,
        classes: Classes | None = None,
        drop_unmatched: bool = False,
        group_rows: bool = False,
        exif: bool = True,
        cache_key: str | None = None,
        cache: bool | Size = True,
        on_error: str = "raise",
        max_skipped: int | None = None,
        fast: bool = False,
        split: str | None = None,
        encoding: str | None = None,
    ) -> None:
        if not isinstance(fields, Mapping) or not fields or "key" in fields:
            raise ValueError(
                'fields must be a dict such as {"image": "{key}.jpg"}, with no field named "key".'
            )
        if table is None and (key is not None or not (target is None or callable(target))):
            raise LabelError("key= and target= name columns of a table. Pass table= as well.")
        files = open_files(source)
        if split is not None:
            files = files.under(find_split(files, split)[0])
        given = {
            name: one if isinstance(one, Field) else Field(one) for name, one in fields.items()
        }
        matched = Matched.find(files, given, classes)
        if table is not None:
            matched.join(
                table,
                files,
                key=key,
                target=None if callable(target) else target,
                classes=classes,
                drop=drop_unmatched,
                grouped=group_rows,
                encoding=encoding,
            )
        if callable(target):
            matched.label(target, classes)
        records = JoinedRecords(files.location, given, matched, bool(exif), prepare is None)
        origin = Origin(records, cache_policy(cache, cache_key), prepare)
        pipeline = Pipeline(
            origin,
            FaultPolicy(records, origin.tally, on_error, max_skipped),
            transform,
            # With either of these the user has said what is cached, for views with any transform.
            PlanOptions(caches_head=prepare is None and cache_key is None, fast=fast),
        )
        super().__init__(pipeline, transform)
