"""The manual's examples, run as the cells of one notebook for each page.

A ```python block is run, as is a ```sh block of one streamkit command. A ```text block right after
it is what it prints, and a picture right after either is the value of its last line.
``<!-- varies -->`` before the text marks figures that depend on the machine or on training.
"""

import ast
import contextlib
import io
import re

from tests.kernels import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
EXAMPLE = re.compile(
    r"^```(?:python|(?P<command>sh(?=\nstreamkit [a-z]+ [a-z])))\n(?P<code>.*?)^```\n"
    r"(?:\n(?P<varies><!-- varies -->\n)?```text\n(?P<printed>.*?)^```\n)?"
    r"(?:\n!\[[^]]*\]\((?P<picture>[^)]*/examples/[^)]*)\))?",
    re.M | re.S,
)
# The tests fetch no weights.
UNTRAINED = {"pretrained=True": "pretrained=False", 'backbone="DEFAULT"': "backbone=None"}


def examples(page):
    return list(EXAMPLE.finditer(page.read_text()))


def run(example, variables, url):
    """What an example prints, and the value of its last line. `url` stands for example.org."""
    code = example["code"].replace("https://example.org", url)
    assert "https://" not in code
    if example["command"]:
        code = f"import streamkit.cli; streamkit.cli.main({code.split()[1:]})"
    for written, untrained in UNTRAINED.items():
        code = code.replace(written, untrained)
    cell = ast.parse(code)
    if not isinstance(cell.body[-1], ast.Expr):
        cell = ast.parse(f"{code}\nNone")
    last = cell.body.pop().value
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        exec(compile(cell, "example", "exec"), variables)
        value = eval(compile(ast.Expression(last), "example", "eval"), variables)
    return printed.getvalue(), value
