"""The ``streamkit`` command. Each subcommand imports only what it needs."""

import argparse
import sys
from collections.abc import Sequence

import streamkit as sk
from streamkit import settings
from streamkit.util.units import format_size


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
        command.add_argument("--encoding", help="of the names in an archive, such as gbk")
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


def _demo(args: argparse.Namespace) -> None:
    from streamkit.cli import demo

    demo.run(args.archive)


def _download(args: argparse.Namespace) -> None:
    if not all(":" in header for header in args.header):
        raise ValueError("Write each --header as 'Name: value'.")
    pairs = (header.split(":", 1) for header in args.header)
    path = sk.download(
        [args.url, *args.mirror],
        args.dest,
        checksum=args.checksum,
        headers={name.strip(): value.strip() for name, value in pairs},
        connections="auto" if args.connections is None else args.connections,
    )
    print(path)


def _source(args: argparse.Namespace) -> "sk.Source":
    return sk.open(args.source, encoding=args.encoding)


def _inspect(args: argparse.Namespace) -> None:
    source = _source(args)
    from streamkit.cli import survey
    from streamkit.cli.suggestion import suggestion

    files = source.__streamkit_files__()
    print(source, *survey.outline(files), "", "To load it:", sep="\n")
    print(f"    {suggestion(files)}")


def _check(args: argparse.Namespace) -> int:
    source, bad = _source(args), 0
    from streamkit.cli import survey

    for error in survey.bad_files(source.__streamkit_files__()):
        print(str(error).rpartition(". ")[0] or error)
        bad += 1
    print(f"{bad:,} of {len(source):,} files are bad.")
    return 1 if bad else 0


def _cache(args: argparse.Namespace) -> None:
    from streamkit.cache import disk

    root = disk.folder()
    kept = [(file.size, file.label) for file in disk.listing(root)]
    for kind in ("index", "unpacked"):
        folder = settings.scratch(kind)
        paths = [path for path in folder.iterdir() if path.suffix != ".lock"] if folder else []
        if paths:
            kept.append((sum(path.stat().st_size for path in paths), f"({kind})"))
        if args.action == "clear":
            for path in paths:
                path.unlink(missing_ok=True)
    total = format_size(sum(size for size, _ in kept))
    if args.action == "clear":
        disk.trim(0)
        print(f"Cleared {total}.")
        return
    for size, label in kept:
        print(f"{format_size(size):>10}  {label}")
    where = root.parent if root else settings.home()
    print(f"{total:>10}  in {where}; the cache's budget is {format_size(disk.budget())}")
