"""Finds the header and the rows of a table that is saved as delimited text."""

from __future__ import annotations

import csv
import io
import itertools
import re
import sys
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from rollout.common.plain import KEYS
from rollout.errors import InputError

_DELIMITERS = ",;\t"
_BARE_NAMES = re.compile(r'[\w."]+([,;\t][\w."]+)+\s*')
_SEARCHED_ROWS = 30
"""The header is among this many rows that are not blank."""


class TableRow(NamedTuple):
    """A row of cells, which may span lines."""

    line: int
    """Its first, counted from 1."""
    cells: list[str]
    text: str
    """As it is in the file."""

    @property
    def names(self) -> list[str]:
        """The cells without spaces around them, up to the last that is not blank."""
        names = [cell.strip() for cell in self.cells]
        while names and not names[-1]:
            names.pop()
        return names


class PromptTable:
    """Delimited text whose header names a prompt's column: `key`, or else one of `KEYS`.

    Every method raises `InputError` for a table that can be read in two ways. Its message begins with a line number.
    """

    def __init__(self, text: str, key: str | None, usual_delimiter: str) -> None:
        csv.field_size_limit(sys.maxsize)
        self._lines, self._key = io.StringIO(text, newline=None).readlines(), key
        self._tops = {
            delimiter: list(itertools.islice(self._read(delimiter, 1, strict=False), _SEARCHED_ROWS))
            for delimiter in dict.fromkeys(usual_delimiter + _DELIMITERS)
        }

    def is_in_plain_text(self) -> bool:
        """Whether a file that could have a prompt on each line is a table instead."""
        top = self._tops["\t"]
        if _usual_width(top) > 1 or any(len(row.cells) > 1 and self._column(row) is not None for row in top):
            return True
        if top and len(top[0].names) == 1 and self._column(top[0]) is not None:
            return True
        # Commas are common in prose, so they count only in a line such as `id,prompt`.
        rows = itertools.chain(*self._tops.values())
        return any(self._column(row) is not None and _BARE_NAMES.fullmatch(row.text) for row in rows)

    def check_unquoted(self) -> None:
        """Refuse lines of prompts that are a spreadsheet's one column, in which some cells have gained quotes."""
        try:
            rows = list(self._read("\t", 1, strict=True))
        except InputError:
            return
        quoted = [row for row in rows if row.text.startswith('"')]
        has_bare_quotes = any('"' in row.text for row in rows if not row.text.startswith('"'))
        if quoted and not has_bare_quotes and all(re.search('[,"\n]', row.cells[0]) for row in quoted):
            raise InputError(
                f"line {quoted[0].line}: it is quoted like a spreadsheet's cell. If it is one, put a line that says "
                "prompt at the top. To keep the quotes, save the prompts as JSON Lines"
            )

    def rows(self) -> Iterator[tuple[int, dict[str, str] | InputError]]:
        """Each row's line, with its cells by name or with what is wrong with it."""
        if not self._tops[","]:
            return
        delimiter = self._delimiter()
        header = self._header(self._tops[delimiter])
        names = [
            name.lower() if name.lower() in KEYS and self._key in (None, name.lower()) else name
            for name in header.names
        ]
        if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
            raise InputError(
                f"line {header.line}: two columns are named {twice[0]!r}. Rename one, "
                "or if the header is further down, name its prompt's column with --key"
            )
        padded = _paddings(header, delimiter)
        for row in itertools.islice(self._read(delimiter, header.line, strict=True), 1, None):
            if row.names == header.names and len(names) > 1:
                continue  # files that were joined have a header at each seam
            try:
                _check_shape(row, header)
                cells = self._spaced_cells(row, names, padded, delimiter)
            except InputError as error:
                yield row.line, error
            else:
                yield row.line, {name: cell for name, cell in zip(names, cells, strict=False) if name}

    def _read(self, delimiter: str, line: int, strict: bool) -> Iterator[TableRow]:
        """The rows from `line` on that are not blank. No cell begins with a space, unless that is inside quotes."""
        skipped = line - 1
        lines = itertools.islice(self._lines, skipped, None)
        # Files that were joined with `cat` have a BOM at each seam.
        lines_without_bom = (each.removeprefix("\ufeff") for each in lines)
        reader = csv.reader(lines_without_bom, delimiter=delimiter, strict=strict, skipinitialspace=True)
        try:
            for cells in reader:
                end = skipped + reader.line_num
                is_hint = line == 1 and re.fullmatch(r'"?sep=."?\W*', self._lines[0])  # Excel reads it
                if any(map(str.strip, cells)) and not is_hint:
                    yield TableRow(line, cells, "".join(self._lines[line - 1 : end]).removeprefix("\ufeff"))
                line = end + 1
        except csv.Error as error:
            raise InputError(f"line {line}: not valid CSV ({error})") from None

    def _is_prompts(self, name: str) -> bool:
        """Whether a column of this name holds the prompt."""
        if self._key is None:
            return name.lower() in KEYS
        return name == self._key or self._key.startswith(f"{name}.") or self._key == name.lower() in KEYS

    def _column(self, row: TableRow) -> int | None:
        """Where the prompt's name is in a row that has it."""
        return next((index for index, name in enumerate(row.names) if name and self._is_prompts(name)), None)

    def _delimiter(self) -> str:
        """The one that makes a header of several columns soonest, or else a header of one, or else the most columns."""

        def rank(delimiter: str) -> tuple[int, int]:
            rows = self._tops[delimiter]
            headers = [row for row in rows if self._column(row) is not None]
            if wide := [row.line for row in headers if len(row.cells) > 1]:
                return 0, wide[0]
            return (1, 0) if headers else (2, -_usual_width(rows))

        return min(self._tops, key=rank)

    def _header(self, rows: list[TableRow]) -> TableRow:
        """The row that names the prompt's column, below any titles and any band of group names."""
        named = [index for index, row in enumerate(rows) if self._column(row) is not None]
        if self._key is not None:
            named = [index for index in named if self._key in rows[index].names] or named
        if not named:
            raise self._no_header(rows)
        index = named[0]
        for later in named[1:]:
            if self._is_title_of(rows[index:later], rows[later]):
                index = later
        header = rows[index]
        if self._key is None:
            self._check_above(rows[:index], header)
            if index + 1 < len(rows):
                self._check_below(header, rows[index + 1])
        return header

    def _is_title_of(self, above: list[TableRow], row: TableRow) -> bool:
        """Whether `above` are titles and bands of `row`, though the first of them has a prompt's name too."""
        if len(above) == 1 and [name.lower() for name in above[0].names] == [
            name.lower() for name in row.names
        ]:
            return True
        first, column = self._column(above[0]), self._column(row)
        assert first is not None and column is not None
        is_same = first == column or above[0].names[first].lower() == row.names[column].lower()
        return is_same and all(_unnamed(each, row) for each in above) and not _has_number(row)

    def _check_above(self, above: list[TableRow], header: TableRow) -> None:
        """A row of data may have a cell such as `text` too. The true header is then above it."""
        for row in above:
            if len(row.names) > 1 and (_has_number(header) or not _unnamed(row, header)):
                raise InputError(
                    f"line {row.line}: it has {no_field(row.names, None)}. "
                    f"If line {header.line} is the header, give --key {self._name_in(header)}"
                )

    def _check_below(self, header: TableRow, below: TableRow) -> None:
        """A band may have a name such as `Prompt` too. The true header is then below it."""
        column, other = self._column(header), self._column(below)
        # pandas gives its index no name.
        pairs = zip(header.cells[1:], below.names[1:], strict=False)
        unnamed = any(cell and not name.strip() for name, cell in pairs)
        is_wider = len(below.names) > len(header.cells)
        is_under_title = (
            len(header.cells) == 1 and _BARE_NAMES.fullmatch(below.text) and '"' not in below.text
        )
        if unnamed or is_under_title or (other is not None and (other == column or is_wider)):
            raise InputError(
                f"line {header.line}: either it or line {below.line} could be the header. "
                f"Give --key {self._name_in(header)} if it is this one, "
                f"or else --key with the prompt's name among {below.names!s:.200}"
            )

    def _name_in(self, row: TableRow) -> str:
        return next(filter(self._is_prompts, row.names))

    def _no_header(self, rows: list[TableRow]) -> InputError:
        width = _usual_width(rows)
        likeliest = next((row for row in rows if len({*row.names} - {""}) >= width), rows[0])
        return InputError(
            f"line {likeliest.line}: it has {no_field(likeliest.names, self._key)}. A table needs a header row. "
            "If each whole line is a prompt, save them as JSON Lines"
        )

    def _spaced_cells(
        self, row: TableRow, names: list[str], padded: list[_Padding], delimiter: str
    ) -> list[str]:
        """A cell keeps its spaces, unless its column's name is padded too, as in `answer, prompt`."""
        if not any(each.before for each in padded) and f"{delimiter} " not in delimiter + row.text:
            return row.cells
        cells = []
        for name, cell, own, usual in zip(names, row.cells, _paddings(row, delimiter), padded, strict=False):
            if own.quoted:
                cells.append(cell)
            elif not usual.before:
                cells.append(" " * own.before + cell)
            elif cell and self._is_prompts(name) and own.before > usual.before and own.start != usual.start:
                raise InputError(
                    f"the header has spaces before {name!r}, and this cell has more. "
                    "Put the cell in quotes, with the spaces that belong to it"
                )
            else:
                cells.append(cell.rstrip(" ") if usual.after else cell)
        return cells


class _Padding(NamedTuple):
    """The spaces around a cell, outside any quotes."""

    before: int
    after: int
    start: int
    """Where the cell itself begins in its row."""
    quoted: bool


def _paddings(row: TableRow, delimiter: str) -> list[_Padding]:
    """`csv` does not say which cells were quoted, so this steps through the row's text beside them."""
    paddings, position = [], 0
    for cell in row.cells:
        start = position
        while row.text.startswith(" ", start):
            start += 1
        quoted = row.text.startswith('"', start)
        after = 0 if quoted else len(cell) - len(cell.rstrip(" "))
        paddings.append(_Padding(start - position, after, start, quoted))
        position = start + len(cell) + (2 + cell.count('"') if quoted else 0) + len(delimiter)
    return paddings


def _check_shape(row: TableRow, header: TableRow) -> None:
    if any(row.cells[len(header.cells) :]):
        raise InputError(
            f"it has {len(row.cells)} cells under {len(header.cells)} names; put a cell that has a delimiter in quotes"
        )
    if row.names == header.names:
        raise InputError(
            "it repeats the header. Delete it, or if it is a prompt, save the prompts as JSON Lines"
        )


def _unnamed(upper: TableRow, lower: TableRow) -> list[int]:
    """The columns that `lower` fills, and for which `upper` has no name of their own, as a title or a band has not."""
    names = upper.names
    return [
        index
        for index, cell in enumerate(lower.names)
        if cell and (index >= len(names) or not names[index] or names[index] in names[:index])
    ]


def _has_number(row: TableRow) -> bool:
    return any(re.fullmatch(r"-?[\d.,]+", name) for name in row.names)


def _usual_width(rows: list[TableRow]) -> int:
    """How many cells half of the rows have, or 1. A line that is only indented has one."""
    widths = Counter(len(row.cells) for row in rows if row.cells[0] or len([*filter(None, row.names)]) > 1)
    shared = [width for width, count in widths.items() if count > 1 and 2 * count >= len(rows)]
    return max(shared, default=1)


def no_field(names: list[str], key: str | None) -> str:
    wanted = repr(key) if key else f"{', '.join(KEYS[:-1])} or {KEYS[-1]}"
    return f"no field {wanted}, only {names!s:.200}; name the prompt's with --key"
