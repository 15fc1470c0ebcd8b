import os
from codecs import BOM_UTF8

import pytest

from covo_fsm import UsageError
from covo_fsm.diagrams import state_diagram
from covo_fsm.diagrams.files import END, START
from tests.support import ROOT

DIAGRAM = state_diagram()
BLOCK = f"```mermaid\n{DIAGRAM.mermaid}```\n"


@pytest.fixture
def page(tmp_path):
    path = tmp_path / "page.md"
    path.write_text(f"{START}\n{END}\n")
    return path


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "head",
    [b"", BOM_UTF8, b"caf\xe9 \r\nmixed\n", f"````\n```\n{START}\n````\nSee `{END}`\n".encode()],
)
def test_only_the_block_changes(page, head, newline):
    def content(block):
        return head + f"{START}\n{block}{END}  \n\nlast line".replace("\n", newline).encode()

    page.write_bytes(content("old\n"))
    assert DIAGRAM.inject(page, check=True)
    assert page.read_bytes() == content("old\n")
    assert DIAGRAM.inject(page)
    assert page.read_bytes() == content(BLOCK)
    inode = page.stat().st_ino
    assert not DIAGRAM.inject(page)
    assert page.stat().st_ino == inode


def test_a_block_in_a_list_keeps_its_indent(page):
    page.write_text(f"- item\n  {START}\n  {END}\n")
    DIAGRAM.inject(page)
    assert page.read_text().splitlines()[2:-1] == [f"  {line}" for line in BLOCK.splitlines()]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no marked block"),
        (f"```\n{START}\n{END}\n```\n", "no marked block"),
        (f"text\n{START}\nprecious\n", "line 2: .* after it"),
        (f"{END}\n{START}\n", "line 1: .* before it"),
        (f"{START}\nprecious\n{START}\n{END}\n", "line 3: a second"),
        (f"{START}\n{END}\n{START}\n{END}\n", "line 3: a second"),
        (f"{START}\n{END}\n{END}\n", "line 3: .* before it"),
        (f"{START}\n<!-- /covo-fsm:diagram b -->\n", "line 2: .* before it"),
        (f"{START}\n```\n{END}\n", "fence is left open"),
    ],
)
def test_wrong_markers_are_refused_and_nothing_is_written(page, text, cause):
    page.write_text(text)
    with pytest.raises(UsageError, match=cause):
        DIAGRAM.inject(page)
    assert page.read_text() == text


def test_a_failed_write_leaves_the_old_file_and_no_other(page, monkeypatch):
    def disk_full(descriptor):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="disk full"):
        DIAGRAM.inject(page)
    assert page.read_text() == f"{START}\n{END}\n"
    assert list(page.parent.iterdir()) == [page]


def test_links_and_permissions_are_kept_and_new_files_are_ordinary(page, tmp_path):
    page.chmod(0o664)
    (link := tmp_path / "link.md").symlink_to(page)
    DIAGRAM.inject(link)
    assert link.is_symlink() and BLOCK in page.read_text()
    assert page.stat().st_mode & 0o777 == 0o664
    DIAGRAM.save(new := tmp_path / "new.gv")
    (ordinary := tmp_path / "ordinary").touch()
    assert (new.read_text(), new.stat().st_mode) == (DIAGRAM.dot, ordinary.stat().st_mode)


def test_each_named_block_is_filled_alone(page):
    def content(plain="", flow=""):
        named = "<!-- covo-fsm:diagram {0} -->\n{1}<!-- /covo-fsm:diagram {0} -->\n".format
        return named("flow-2", "") + f"{START}\n{plain}{END}\n" + named("flow", flow)

    page.write_text(content())
    DIAGRAM.inject(page, block="flow")
    assert page.read_text() == content(flow=BLOCK)
    DIAGRAM.inject(page)
    assert page.read_text() == content(BLOCK, BLOCK)
    with pytest.raises(UsageError, match=r"diagram loop -->.* 'flow-2', '', 'flow'"):
        DIAGRAM.inject(page, block="loop")


@pytest.mark.parametrize("name", ["page.rst", "page.html", "page.py", "page"])
def test_a_file_that_is_not_markdown_is_refused(page, name):
    other = page.rename(page.with_name(name))
    with pytest.raises(UsageError, match="not Markdown"):
        DIAGRAM.inject(other)
    assert other.read_text() == f"{START}\n{END}\n"


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.dot")
    with pytest.raises(UsageError, match="not a regular file"):
        DIAGRAM.save(pipe)


def test_an_svg_is_checked_without_graphviz(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    committed, copy = ROOT / "diagrams/compact.svg", tmp_path / "copy.svg"
    assert not DIAGRAM.save(committed, check=True), "run `make diagrams`"
    assert state_diagram(view="full").save(committed, check=True)
    copy.write_bytes(committed.read_bytes().replace(b"\n", b"\r\n"))
    assert not DIAGRAM.save(copy, check=True)
    copy.write_bytes(committed.read_bytes().replace(b"idle", b"lazy"))
    assert DIAGRAM.save(copy, check=True)
