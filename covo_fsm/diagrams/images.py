"""DOT text as SVG or PNG, through Graphviz."""

import re
from hashlib import sha256

from covo_fsm._support.extras import needs
from covo_fsm.errors import UsageError

STAMP = re.compile(rb"<!-- covo-fsm \w+ -->\n\Z")


def _graphviz(dot: str, format: str) -> bytes:
    try:
        with needs("diagrams"):
            import graphviz  # type: ignore[import-untyped]
    except ModuleNotFoundError as error:
        raise UsageError(f"{error}. Mermaid and DOT need no extra") from None
    try:
        image: bytes = graphviz.pipe("dot", format, dot.encode(), quiet=True)
    except graphviz.ExecutableNotFound:
        raise UsageError(
            f"{format} needs Graphviz's `dot` on the PATH: apt install graphviz, or brew install "
            "graphviz. Mermaid and DOT need no program"
        ) from None
    except graphviz.CalledProcessError as error:
        cause = error.stderr.decode(errors="replace").strip()
        raise UsageError(f"Graphviz could not draw the {format}: {cause}") from None
    return image


def png(dot: str) -> bytes:
    """The picture as pixels."""
    return _graphviz(dot, "png")


def svg(dot: str) -> bytes:
    """One `<svg>` element, fit for a file or a page, and then a stamp for `is_svg_of`."""
    image = _graphviz(dot, "svg").replace(b"\r\n", b"\n")
    image = image[image.index(b"<svg") :]
    # Graphviz gives the row of an internal edge a prefix to its id, and no class.
    image = image.replace(b'<g id="a_edge__', b'<g class="edge internal" id="edge__')
    return image + _stamp(dot, image)


def is_svg_of(dot: str, file: bytes) -> bool:
    """Whether `svg(dot)` made this, with any version of Graphviz, and no one has edited it."""
    image = STAMP.sub(b"", file)
    return file == image + _stamp(dot, image)


def _stamp(dot: str, image: bytes) -> bytes:
    return f"<!-- covo-fsm {sha256(dot.encode() + image).hexdigest()} -->\n".encode()
