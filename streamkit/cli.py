"""The ``streamkit`` command. Each subcommand imports only what it needs."""

import argparse
import sys
from collections.abc import Sequence

import streamkit as sk


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="streamkit", description=sk.__doc__.splitlines()[0])
    parser.add_argument("--version", action="version", version=sk.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="cross-validate a small CNN on an archive")
    demo.add_argument("archive", nargs="?", help="class folders of images (default: synthetic)")
    demo.set_defaults(run=_demo)

    args = parser.parse_args(argv)
    try:
        return args.run(args) or 0
    except sk.StreamkitError as error:
        print(f"streamkit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _demo(args: argparse.Namespace) -> None:
    from streamkit import demo

    demo.run(args.archive)
