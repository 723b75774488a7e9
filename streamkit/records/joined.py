"""Samples made of several files that share a key, and of a table's rows."""

import copy
import hashlib
import warnings
from collections.abc import Mapping

import numpy as np
import torch

from streamkit.decode import image
from streamkit.decode.decoders import DECODERS, DecodeOptions, Decoder, Encoded, decoder_for
from streamkit.decode.image import ImageOptions
from streamkit.decode.roles import Role, role_by_type
from streamkit.errors import SampleError, SourceError
from streamkit.records.fields import Field
from streamkit.records.matching import Matched
from streamkit.records.records import FileColumn, Records
from streamkit.sources.fileset import FileSet
from streamkit.tables.catalog import Catalog
from streamkit.util.text import examples

Files = dict[str, Encoded | None]


class JoinedRecords(Records[Files]):
    """Each sample is a dict: its decoded files, ``"target"``, ``"key"`` and the table's columns.

    With `same_size`, an image and its mask must be of one height and width.
    """

    def __init__(
        self, name: str, fields: Mapping[str, Field], matched: Matched, exif: bool, same_size: bool
    ) -> None:
        self.name = name
        self._fields = fields
        self._matched = matched
        self._same_size = same_size
        self._options = {
            field_name: DecodeOptions(
                ImageOptions(exif=exif, keep_depth=field.keep_depth),
                field.mapping,
                field.mono,
                field.rate,
            )
            for field_name, field in fields.items()
        }
        self.file_columns = {}
        for field_name, field in fields.items():
            files, members = matched.files[field_name], matched.members[field_name]
            decoder = _usual_decoder(field_name, field, files, members)
            self.file_columns[field_name] = FileColumn(files, members, decoder)
        self.user_code = [f"the decoder of {n!r}" for n, f in fields.items() if callable(f.decode)]
        self.roles = self._roles()

    @property
    def catalog(self) -> Catalog:
        return self._matched.catalog

    def read(self, row: int) -> Files:
        raw: Files = dict.fromkeys(self._fields)
        for name, (files, members, _) in self.file_columns.items():
            if (member := members.item(row)) >= 0:
                data = files.read_at(member)
                raw[name] = Encoded(data, files.describe(member), self._options[name])
        return raw

    def decode(self, row: int, raw: Files, spare: object) -> object:
        sample: dict[str, object] = {}
        for name in self._fields:
            file = raw.pop(name)
            if file is not None and spare is not None:  # the first step wants an array
                file = file._replace(options=file.options._replace(channels_last=True))
            sample.update(self._decode_field(name, row, file))
        if self._same_size:
            self._check_sizes(row, sample)
        if self._matched.labelled:
            target = self.catalog.targets[row]
            sample["target"] = torch.from_numpy(target.copy()) if target.ndim else _plain(target)
        sample["key"] = self.catalog.keys[row]
        for name, cell in self._cells(row).items():
            sample.setdefault(name, cell)
        return sample

    def identity(self) -> str:
        digest = hashlib.sha256(ascii((image.VERSION, self._matched.labelled)).encode())
        for name, (files, members, decoder) in self.file_columns.items():
            role = self._fields[name].role
            described = name, decoder and decoder.name, role, self._options[name], files.identity
            digest.update(ascii(described).encode() + members.tobytes())
        table, bounds = self._matched.groups or (self.catalog, np.zeros(0))
        own = {"": table.keys, " targets": self.catalog.targets, " bounds": bounds}
        for label, values in [*table.columns.items(), *own.items()]:
            if isinstance(values, np.ndarray) and values.dtype.hasobject:
                flat = ascii([np.asarray(cell, object).tolist() for cell in values]).encode()
            elif isinstance(values, np.ndarray):
                flat = values.dtype.str.encode() + values.tobytes()
            else:
                flat = ascii(list(values)).encode()
            digest.update(ascii((label, len(flat))).encode() + flat)
        return f"joined {digest.hexdigest()}"

    def explain(self) -> str:
        return f"decoding of {', '.join(self._fields)}"

    def _roles(self) -> dict[str, Role]:
        roles = {}
        for name, field in self._fields.items():
            decoder = self.file_columns[name].decoder
            if field.role is not None:
                roles[name] = Role(field.role)
            # Text or bytes that `prepare` turns into an array are not known to be plain any more.
            elif decoder is not None and decoder.role is not Role.PLAIN:
                roles[name] = decoder.role
            if decoder is not None and decoder.companion:
                roles[name + decoder.companion] = Role.PLAIN
        if self.catalog.targets.ndim > 2:
            roles["target"] = Role.PLAIN
        return roles

    def _decode_field(self, name: str, row: int, file: Encoded | None) -> dict[str, object]:
        field, (files, members, decoder) = self._fields[name], self.file_columns[name]
        if callable(field.decode):
            return {name: None if file is None else field.decode(file.data)}
        if file is not None and field.decode is None and field.role != "mask":
            decoder = decoder_for(files.names[members.item(row)])  # a pattern may match several
        assert decoder is not None
        entries = decoder.entries(name, file)
        value = entries[name]
        if isinstance(value, torch.Tensor) and field.role not in (None, decoder.role.value):
            entries[name] = value.as_subclass(torch.Tensor)  # or its type would say otherwise
        return entries

    def _check_sizes(self, row: int, sample: Mapping[str, object]) -> None:
        roles = {name: role_by_type(value) for name, value in sample.items()}
        sizes = {
            name: tuple(value.shape[-2:])
            for name, value in sample.items()
            if isinstance(value, torch.Tensor) and roles[name] in (Role.IMAGE, Role.MASK)
        }
        if Role.MASK in roles.values() and len(set(sizes.values())) > 1:
            raise SampleError(
                f"The image and mask of {self.describe(row)} differ in height and width: {sizes}. "
                "If the mask ignores the image's EXIF tag, pass exif=False. If they are meant to "
                "differ, resize them in prepare=."
            )

    def _cells(self, row: int) -> dict[str, object]:
        if self._matched.groups is None:
            return {name: _plain(values[row]) for name, values in self.catalog.columns.items()}
        table, bounds = self._matched.groups
        rows = range(bounds[row], bounds[row + 1])
        return {name: [_plain(values[i]) for i in rows] for name, values in table.columns.items()}


def _usual_decoder(name: str, field: Field, files: FileSet, members: np.ndarray) -> Decoder | None:
    """Check a field's decoders now, so that a missing one is no bad sample. Gives the first."""
    if isinstance(field.decode, str):
        DECODERS[field.decode].require()
        return DECODERS[field.decode]
    if field.decode is not None:
        return None
    file_names = files.names.take(members[members >= 0])
    found = {decoder.name: decoder for decoder in map(decoder_for, file_names) if decoder}
    if odd := [file for file in file_names if decoder_for(file) is None]:
        raise SourceError(
            f"No decoder is known for {examples(odd, 2)}. Give one, as in sk.Field("
            f"{field.pattern!r}, decode=...): {', '.join(DECODERS)} or a function."
        )
    for decoder in found.values():
        decoder.require()
    if list(found) == ["image"] and field.role == "mask":
        return DECODERS["mask"]
    if list(found) == ["image"] and field.role is None and "mask" in name.lower():
        warnings.warn(
            f"The field {name!r} will be decoded as a colour image. For class indices, write "
            f'sk.Field({field.pattern!r}, decode="mask").',
            stacklevel=4,
        )
    return next(iter(found.values()), DECODERS["bytes"])


def _plain(value: object) -> object:
    """A Python number, except for float32, which should stay that in a batch."""
    if isinstance(value, list | np.ndarray):  # the user's own cell, which a transform may change
        return copy.deepcopy(value)
    return value.item() if isinstance(value, np.generic) and value.dtype != np.float32 else value
