"""The ``streamkit`` command. Each subcommand imports only what it needs."""

import argparse
import codecs
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import streamkit as sk
from streamkit import settings
from streamkit.util.text import format_size

if TYPE_CHECKING:
    from streamkit.sources.fileset import FileSet
    from streamkit.ui.cli.survey import Part


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="streamkit", description=sk.__doc__.splitlines()[0])
    parser.add_argument("--version", action="version", version=sk.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="cross-validate a small CNN on an archive")
    demo.add_argument("archive", nargs="?", help="class folders of images (default: synthetic)")
    demo.set_defaults(run=_demo)

    download = commands.add_parser("download", help="download a file; run it again to resume")
    download.add_argument("url")
    download.add_argument("dest", nargs="?", help="a file, or a folder ending in /")
    download.add_argument("--checksum", help="sha256:HEX or md5:HEX")
    download.add_argument("--mirror", action="append", default=[], help="another URL to try")
    download.add_argument("--header", action="append", default=[], help="'Name: value'")
    download.add_argument("--connections", type=int, help="default: 2, or 8 on a slow link")
    download.set_defaults(run=_download)

    inspect = commands.add_parser("inspect", help="show a source's layout, and how to load it")
    inspect.set_defaults(run=_inspect)
    check = commands.add_parser("check", help="decode every file and list the bad ones")
    check.set_defaults(run=_check)
    pack = commands.add_parser("pack", help="write a folder or archive to a plain zip")
    pack.set_defaults(run=lambda args: print(sk.pack(_source(args), args.dest)))
    for command in (inspect, check, pack):
        command.add_argument("source", help="a folder, an archive, a path into one, or a URL")
        command.add_argument("--encoding", type=_encoding, help="of an archive's names, as in gbk")
    pack.add_argument("dest", help="the zip to write")

    cache = commands.add_parser("cache", help="list or clear what streamkit keeps on disk")
    cache.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    cache.set_defaults(run=_cache)

    args = parser.parse_args(argv)
    try:
        return args.run(args) or 0
    except (sk.StreamkitError, ValueError) as error:
        print(f"streamkit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _encoding(name: str) -> str:
    try:
        return codecs.lookup(name).name
    except LookupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _demo(args: argparse.Namespace) -> None:
    from streamkit.ui.cli import demo

    demo.run(args.archive)


def _download(args: argparse.Namespace) -> None:
    if not all(":" in header for header in args.header):
        raise ValueError("Write each --header as 'Name: value'.")
    pairs = (header.split(":", 1) for header in args.header)
    path = sk.download(
        [args.url, *args.mirror] if args.mirror else args.url,  # a repository is never in a list
        args.dest,
        checksum=args.checksum,
        headers={name.strip(): value.strip() for name, value in pairs},
        connections="auto" if args.connections is None else args.connections,
    )
    print(path)


def _source(args: argparse.Namespace) -> "sk.Source":
    return sk.open(args.source, encoding=args.encoding)


def _rows_or_files(args: argparse.Namespace, unreadable: set[str]) -> "list[Part] | FileSet":
    from streamkit.records.columns.opening import Files, open_source
    from streamkit.ui.cli import survey

    found = open_source(_source(args) if args.encoding else args.source, None, None)
    if isinstance(found, Files):
        parts = list(survey.rows_in(found.files, unreadable))
        return parts if parts or unreadable else found.files
    return [(args.source, found, {})]


def _inspect(args: argparse.Namespace) -> None:
    from streamkit.downloads.hub.repository import Repository
    from streamkit.records.row_choices import described
    from streamkit.ui.cli import survey
    from streamkit.ui.cli.suggestion import suggestion

    lines, unreadable = list[str](), set[str]()
    if repository := Repository.at(args.source):
        lines, line = survey.of_repository(repository)
    elif isinstance(found := _rows_or_files(args, unreadable), list):
        for _, rows, _ in found:
            with survey.noting(unreadable):
                lines += [rows.location, *described(rows)]
        if unreadable:  # a line for the rest would leave out samples
            print(*lines, sep="\n")
            raise sk.SourceError("\n".join(sorted(unreadable)))
        line = survey.line_for_rows(*found[0])
    else:
        lines = [repr(sk.Source(found)), *survey.outline(found)]
        line = suggestion(found, args.source)
    if args.encoding:
        opened = f"sk.open({args.source!r}, encoding={args.encoding!r})"
        line = line.replace(repr(args.source), opened, 1)
    print(*lines, "", "To load it:", f"    {line}", sep="\n")


def _check(args: argparse.Namespace) -> int:
    from streamkit.ui.cli import survey

    if isinstance(found := _rows_or_files(args, unreadable := set[str]()), list):
        columns = list(survey.bad_cells(found, unreadable))
        faults = [fault for bad, _ in columns for fault in bad]
        count, unit = sum(length for _, length in columns), "cells"
    else:
        outcomes = list(survey.faults_of_files(found, args.encoding))
        faults, count, unit = list(filter(None, outcomes)), len(outcomes), "files"
    for fault in faults:
        print(fault.rpartition(". ")[0] or fault)
    print(f"{len(faults):,} of {count:,} {unit} are bad.")
    if unreadable:
        raise sk.SourceError("\n".join(["Not all could be checked.", *sorted(unreadable)]))
    return 1 if faults else 0


def _cache(args: argparse.Namespace) -> None:
    from streamkit.downloads.hub import snapshot
    from streamkit.memory.cache import disk
    from streamkit.sources import saved

    root = disk.folder()
    kept = [(file.size, file.label) for file in disk.listing(root)]
    # Other programs may use these folders too.
    written_in = {
        "index": saved.indexes_in,
        "unpacked": saved.copies_in,
        "hub": snapshot.written_in,
    }
    for folder in filter(None, map(settings.scratch, written_in)):
        if paths := set(filter(Path.is_file, written_in[folder.name](folder))):
            kept.append((sum(path.stat().st_size for path in paths), f"({folder.name})"))
        if args.action == "clear":
            for path in paths:
                _delete(path, folder)
    total = format_size(sum(size for size, _ in kept))
    if args.action == "clear":
        disk.trim(0)
        print(f"Cleared {total}.")
        return
    for size, label in kept:
        print(f"{format_size(size):>10}  {label}")
    where = root.parent if root else settings.home()
    print(f"{total:>10}  in {where}; the cache's budget is {format_size(disk.budget())}")


def _delete(path: Path, folder: Path) -> None:
    """Delete a file, and the folders within `folder` that this leaves empty."""
    path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # at the first that is not empty
        while (path := path.parent) != folder:
            path.rmdir()
