"""Reading a file a line at a time."""

import sys
from collections.abc import Iterator
from functools import partial
from os import PathLike

from covo_fsm.errors import InvalidFormat

MAX_LINE = 128 * 2**20  # characters


def numbered_lines(path: str | PathLike[str]) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number. The path "-" is standard input."""
    source = sys.stdin.fileno() if path == "-" else path
    # A byte that is not UTF-8 gets as far as its line, where the error can name it.
    with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=path != "-") as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise InvalidFormat(f"line {number}: over the limit of {MAX_LINE} characters")
            if not line.isspace():
                yield number, line
