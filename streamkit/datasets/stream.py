"""Samples made of several files, or of several columns."""

from collections.abc import Callable, Mapping
from typing import Literal

from numpy.typing import ArrayLike

from streamkit.datasets.base import BaseDataset
from streamkit.datasets.pipeline.pipeline import Pipeline
from streamkit.datasets.pipeline.sample_loader import Policy
from streamkit.records.choosing import field_records
from streamkit.records.fields import Field
from streamkit.records.labels.catalog import Classes, Labelling, TargetColumns
from streamkit.records.labels.reading import TableSource
from streamkit.records.neighbours import require_agreement_with_the_latest
from streamkit.settings import Size
from streamkit.sources.locate import Location
from streamkit.transforms.plan import PlanOptions
from streamkit.transforms.settings import settings_of
from streamkit.transforms.step import Transform


class StreamDataset(BaseDataset):
    """Dicts of decoded files that share a key, with the table's columns and ``"key"``.

    Args:
        source: A `Source`, or anything that `sk.open` takes. Or rows: Parquet, Arrow, HDF5 or NumPy
            files, a dict of arrays, or ``hf://datasets/OWNER/NAME``.
        fields: Each field's name, with a pattern or a `Field`. For rows, with a column's name in
            place of the pattern; None takes all the columns.
        table: A path or DataFrame with a row for each sample, in the order wanted.
        key: The table's column of ids. Default: the one that matches the files.
        prepare: A function of the sample. Its result is cached unless it is random.
        transform: Runs on every read, on the whole sample, so that image and mask stay aligned:
            torchvision v2, albumentations, MONAI or a function.
        target: A column, several, or a function of the key. It gives `targets`, `classes` and each
            sample's ``"target"``.
        classes: The class names in label order, to number several splits alike.
        drop_unmatched: Drop table rows that have no file or no label, and keys that have no
            image, instead of raising.
        group_rows: Allow several rows for one id. With True, each column is a list. With
            ``"each"``, every row is a sample, its files are cached once for all their rows, and
            `prepare` runs on every read.
        exif: Whether images and masks are turned upright by their EXIF tags. Default: they are,
            and an image whose tag differs from its mask's is refused unless their sizes tell.
        cache_key: Keep what `prepare` gives on disk, under this name, across restarts.
        cache: False for no cache, or a cap on its RAM such as ``"500MB"``.
        on_error: ``"skip"`` passes over samples with a file that cannot be decoded.
        max_skipped: How many may be skipped. Default: 1% of the samples, and at least 100.
        fast: Allow other pixel arithmetic, such as OpenCV's, with the same random choices.
        split: One of folders such as ``train/`` and ``val/``, within which the patterns match.
            Or one of a repository's splits. ``"all"`` reads such folders together.
        encoding: The table's, where it is not UTF-8, UTF-16 or UTF-32.
        config: One of a repository's configs. Default: its default, or its only one.

    Example::

        fields = {"image": "images/{key}.jpg", "mask": sk.Field("masks/{key}.png", decode="mask")}
        sample = sk.StreamDataset("cars.zip", fields)[0]
    """

    def __init__(
        self,
        source: Location | ArrayLike | Mapping[str, ArrayLike],
        fields: Mapping[str, str | Field] | None = None,
        *,
        table: "TableSource | None" = None,
        key: str | None = None,
        prepare: Transform = None,
        transform: Transform = None,
        target: TargetColumns | Callable[[str], object] = None,
        classes: Classes | None = None,
        drop_unmatched: bool = False,
        group_rows: bool | Literal["each"] = False,
        exif: bool | None = None,
        cache_key: str | None = None,
        cache: bool | Size = True,
        on_error: str = "raise",
        max_skipped: int | None = None,
        fast: bool = False,
        split: str | None = None,
        encoding: str | None = None,
        config: str | None = None,
    ) -> None:
        if fields is not None and (
            not isinstance(fields, Mapping) or not fields or "key" in fields
        ):
            raise ValueError(
                'fields must be a dict such as {"image": "{key}.jpg"}, with no field named "key".'
            )
        _check_grouping(group_rows, table, prepare, cache_key)
        given = {
            name: f if isinstance(f, Field) else Field(f) for name, f in (fields or {}).items()
        }
        columns = None if callable(target) else target
        labelling = Labelling(table, key, columns, classes, drop_unmatched, encoding)
        records = field_records(
            source,
            split,
            config,
            given or None,
            labelling,
            target if callable(target) else None,
            grouped=group_rows,
            exif=exif,
            same_size=prepare is None,
        )
        require_agreement_with_the_latest(records, labelling)
        # With a sample for each row, prepare must see the row, which is added after the cache.
        late_prepare, prepare = (prepare, None) if group_rows == "each" else (None, prepare)
        # With a prepare or a key the user has said what is cached, for views with any transform.
        is_said = not (prepare is None and late_prepare is None and cache_key is None)
        options = PlanOptions(
            caches_head=not (is_said or records.late_fields_may_move),
            fast=fast,
            late_fields=records.late_fields,
            prepare=late_prepare,
        )
        policy = Policy.of(cache, on_error, max_skipped, cache_key)
        super().__init__(Pipeline(records, policy, transform, options, prepare=prepare), transform)

    def __streamkit_contents__(self) -> object:
        return super().__streamkit_contents__(), settings_of(self._pipeline.plan.options.prepare)


def _check_grouping(group_rows: object, table: object, prepare: Transform, key: str | None) -> None:
    if group_rows not in (False, True, None, "each"):
        raise ValueError(f'group_rows must be False, True or "each", not {group_rows!r}.')
    if group_rows == "each" and table is None:
        raise ValueError('group_rows="each" gives a sample for each row of a table. Pass table=.')
    if group_rows == "each" and prepare is not None and key is not None:
        raise ValueError(
            'cache_key= keeps what prepare gives, but with group_rows="each" prepare runs on every '
            "read. Leave out cache_key=, or do the slow work in sk.Field(..., decode=function)."
        )
