"""Text and tables for the terminal. Clients choose the names, so none is read as markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from gpucache.errors import one_line


def table(names: Sequence[str], figures: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    made = Table(
        *(Column(name, overflow="fold") for name in names),
        *(Column(name, justify="right", no_wrap=True) for name in figures),
        box=None,
        pad_edge=False,
    )
    for row in rows:
        made.add_row(*map(text, row))
    return made


def text(words: str, style: str = "") -> Text:
    return Text(one_line(words), style)


def show(console: Console, parts: Iterable[RenderableType]) -> None:
    for part in parts:
        # A line stays whole, so that a name or a command in it can be copied.
        console.print(part, soft_wrap=isinstance(part, Text))
