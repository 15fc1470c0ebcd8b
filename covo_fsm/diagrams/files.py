"""Replacing a user's file, or a marked block in it."""

import os
import re
import stat
from codecs import BOM_UTF8
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from covo_fsm.errors import UsageError

START, END = "<!-- covo-fsm:diagram -->", "<!-- /covo-fsm:diagram -->"
MARKER = re.compile(rb"([ \t]*)<!--\s*(/?)covo-fsm:diagram(\s[^>]*)?-->\s*")
FENCE = re.compile(rb"\s*(?:(?:[-*+]|\d+[.)])\s+)?(`{3,}(?!.*`)|~{3,})(.*)", re.DOTALL)


def read(path: Path) -> bytes:
    """The bytes of a file that may then be replaced, as a device or a pipe must not be."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise UsageError(f"{path} is not a regular file")
    return path.read_bytes()


def replace(path: Path, content: bytes) -> None:
    """Write all or nothing. An old file keeps its owner and its permissions."""
    target = path.resolve()  # a link stays a link
    old = target.stat() if target.exists() else None
    if not target.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(target.parent, os.W_OK) or (old and not os.access(target, os.W_OK)):
        raise UsageError(f"cannot write {path}: it or its folder is read-only")
    draft = target.with_name(f".covo-fsm-{uuid4().hex}")
    try:
        draft.touch(0o600 if old else 0o666, exist_ok=False)  # less the umask, as for any new file
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if old:
            if hasattr(os, "chown"):
                with suppress(PermissionError):
                    os.chown(draft, old.st_uid, old.st_gid)
            draft.chmod(stat.S_IMODE(old.st_mode))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def with_block(page: bytes, name: str, code: str, path: str) -> bytes:
    """The page with `code` in the block of this `name`, in its marker's indent and line ending."""
    lines = page.splitlines(keepends=True)
    blocks = _find_blocks(lines, path)
    if name not in blocks:
        start = START.replace(" -->", f" {name} -->") if name else START
        others = f". Its blocks, for --block: {', '.join(map(repr, blocks))}" if blocks else ""
        raise UsageError(
            f"{path} has no marked block {start}. Put that and {END} on lines of their own, "
            f"outside any code fence, in a UTF-8 file{others}"
        )
    first, last, indent = blocks[name]
    newline = lines[first][len(lines[first].rstrip(b"\r\n")) :]
    inside = [indent + line + newline for line in code.encode().splitlines()]
    return b"".join([*lines[: first + 1], *inside, *lines[last:]])


def _find_blocks(lines: list[bytes], path: str) -> dict[str, tuple[int, int, bytes]]:
    """For each name, the lines of its two markers, and the indent."""
    blocks: dict[str, tuple[int, int, bytes]] = {}
    start = None
    name, indent, fence = "", b"", b""
    for index, line in enumerate(lines):
        line = line if index else line.removeprefix(BOM_UTF8)
        if found := FENCE.match(line):
            if not fence:
                fence = found[1]
            elif found[1].startswith(fence) and not found[2].strip():
                fence = b""
        elif not fence and (found := MARKER.fullmatch(line)):  # in code, a marker is an example
            where = f"{path}, line {index + 1}"
            given = (found[3] or b"").decode(errors="replace").strip()
            if found[2]:
                if start is None or given not in ("", name):
                    raise UsageError(f"{where}: {END} has no matching {START} before it")
                blocks[name], start = (start, index, indent), None
            elif start is not None:
                raise UsageError(f"{where}: a second {START} before the first has ended")
            elif given in blocks:
                raise UsageError(f"{where}: a second block named {given!r}; give each its own name")
            else:
                start, name, indent = index, given, found[1]
    if start is not None:
        hint = ", or a code fence is left open" if fence else ""
        raise UsageError(f"{path}, line {start + 1}: {START} has no {END} after it{hint}")
    return blocks
