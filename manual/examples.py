"""Runs a page's examples. As a hook of MkDocs, it puts a tutorial's real output under each."""

import ast
import base64
import contextlib
import html
import io
import re
import shlex
import tempfile
import tomllib
from pathlib import Path

import pandas as pd
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

from jointfit.cli.main import run
from jointfit.display.text import as_text

TUTORIALS = ("tutorial.md", "tumour-growth.md", "trial.md")
BLOCK = re.compile(r"^```(python|toml|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_MOST_LINES = 26


def _text(printed):
    lines = printed.strip("\n").splitlines()
    lines = lines if len(lines) <= _MOST_LINES else [*lines[:12], "..."]
    shown = html.escape("\n".join(lines))
    return f'<pre class="output">{shown}</pre>' * bool(lines)


def _shown(value, title):
    if isinstance(value, Figure):
        value.savefig(buffer := io.BytesIO(), format="png", dpi=100)
        plt.close(value)
        source = base64.b64encode(buffer.getvalue()).decode()
        return f'<p><img alt="{html.escape(title)}" src="data:image/png;base64,{source}"></p>'
    return _text(
        as_text(value) if isinstance(value, pd.DataFrame) else "" if value is None else repr(value)
    )


def output(language, text, names):
    """Of one block: a command's, or the value of Python's last line."""
    if language == "toml":
        assert tomllib.loads(text)
        if named := re.match(r"# (\S+\.toml)\n", text):
            Path(named[1]).write_text(text, encoding="utf-8")
        return ""
    if language == "sh":
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            for line in re.findall(r"^jointfit (?!serve)(.*)", text, re.MULTILINE):
                assert run(shlex.split(line)) == 0, line
        return _text(printed.getvalue())
    tree = ast.parse(text)
    last = tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None)
    exec(compile(tree, "example", "exec"), names)
    return _shown(eval(ast.unparse(last), names), f"The figure from {ast.unparse(last)}")


def with_output(markdown):
    names = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return BLOCK.sub(
            lambda block: f"{block[0]}\n\n{output(*block.groups(), names)}\n", markdown
        )


def on_page_markdown(markdown, page, **_):
    plt.switch_backend("agg")
    return with_output(markdown) if page.file.src_uri in TUTORIALS else markdown
