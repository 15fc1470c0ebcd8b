"""Copy the manual, and all that it links to, into build/, where Zensical makes the site of it.

The pages are written for GitHub. The copy has the repository's layout, so their links still hold.
"""

import re
import shutil
import sys
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
PAGES = BUILD / "pages"
CODE_OR_LINK = re.compile(
    r"^ *(`{3,}).*?^ *\1|`[^`\n]*`|\]\((?![a-z]+:)(?P<path>[^)#\s]+)", re.DOTALL | re.MULTILINE
)
PICTURES = {".png", ".svg"}


def stage(source):
    """Copy a file or folder, as a page unless it is a picture. Returns what its link must gain."""
    suffix = "" if source.suffix in {".md", *PICTURES} else ".md"
    target = PAGES / f"{source.relative_to(ROOT)}{suffix}"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch()  # pages link to each other
        if source.suffix in PICTURES:
            shutil.copyfile(source, target)
        else:
            target.write_text(listing(source) if suffix else page(source), encoding="utf-8")
    return suffix


def page(source):
    def follow(match):
        if not match["path"]:
            return match[0]
        linked = (source.parent / match["path"]).resolve()
        if not linked.exists():
            sys.exit(f"{source.relative_to(ROOT)} links to {match['path']}, which does not exist")
        return match[0].rstrip("/") + stage(linked)

    def unescape(row):
        """In a table, GitHub needs a backslash before a | in code. Here it would show."""
        return re.sub(r"`[^`]*`", lambda code: code[0].replace(r"\|", "|"), row[0])

    text = CODE_OR_LINK.sub(follow, source.read_text(encoding="utf-8"))
    return re.sub(r"(?m)^\|.*", unescape, text)


def listing(source):
    """A page that shows a file, or each file of the program in a folder."""
    text = f"---\nsearch:\n  exclude: true\n---\n# `{source.relative_to(ROOT)}`\n"
    inside = [each for each in source.rglob("*") if each.suffix in {".py", ".html", ".js"}]
    for file in sorted(inside) or [source]:
        heading = f"\n## `{file.relative_to(source)}`\n" if inside else ""
        if code := file.read_text(encoding="utf-8").rstrip():
            text += f"{heading}\n``````{file.suffix[1:]}\n{code}\n``````\n"
    return text


def expanded(nav, unlisted):
    """The navigation with each pattern's pages in its place. They are taken from `unlisted`."""
    entries = []
    for entry in nav:
        if isinstance(entry, dict):
            entries.append({title: expanded(below, unlisted) for title, below in entry.items()})
            continue
        for file in sorted(unlisted.intersection(ROOT.glob(entry))):
            unlisted.remove(file)
            stage(file)
            entries.append(file.relative_to(ROOT).as_posix())
    return [entry for entry in entries if isinstance(entry, str) or any(entry.values())]


def main():
    shutil.rmtree(PAGES, ignore_errors=True)
    config = yaml.safe_load((ROOT / "mkdocs.yml").read_text(encoding="utf-8"))
    unlisted = {ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/**/*.md")}
    config["nav"] = expanded(config["nav"], unlisted)
    if unlisted:
        sys.exit(f"add {min(unlisted).relative_to(ROOT)} to the nav in mkdocs.yml")
    (BUILD / "mkdocs.yml").write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")


if __name__ == "__main__":
    main()
