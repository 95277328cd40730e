"""libFM, libsvm and libffm text: `label index:value ...` or `label field:index:value ...`.

The parser is csrc/cpu/entries/parser.cpp.
"""

import re
from collections.abc import Iterator

import numpy as np

from iofm_ext.data.limits import MAX_INDEX, MAX_ROW_FEATURES
from iofm_ext.data.read.blocks import Block, Column, Entries, Place, factorised
from iofm_ext.data.read.source import Request, Source
from iofm_ext.data.read.text import TextFile
from iofm_ext.ops.native import load

_MOST_SLOTS = 2**23  # of a block, once its rows are padded to the longest
_COMMENT = re.compile(r"#.*")
_ROW = re.compile(r"\s*([-+.\deE]+\s+)?(qid|\d+):(?!:)[-+.\deE:]*(\s|$)")


def looks_like_libfm(head: str) -> bool:
    lines = (line for line in _COMMENT.sub("", head).splitlines() if re.search(r"[^-+.\d\s]", line))
    return bool(_ROW.match(next(lines, "")))


def parse(text: str, path: str, first_line: int = 1, labelled: bool = True) -> Block:
    """Whole lines as a block. Labels may be left out unless `labelled`."""
    text = text if text.endswith("\n") else f"{text}\n"
    found = load("_iofm_cpu").parse_libfm(text, path, first_line, labelled, MAX_INDEX)
    lines, labels, groups, lengths, indexes, values, fields = found
    if fields is not None:  # all blocks may be in memory at once
        fields = fields.astype(np.min_scalar_type(fields.max()))
    place = Place(path, lines=lines)
    block = Block(len(lines), place, entries=Entries(lengths, indexes, values, fields))
    if lengths.max(initial=0) > MAX_ROW_FEATURES:
        where = place.of(int(lengths.argmax()))
        raise ValueError(f"{where}: a row may have at most {MAX_ROW_FEATURES:,} features")
    if labelled:
        roles = {"label": labels}
        if groups:
            roles["group"] = np.array(groups)  # as written: a float would merge long ids
        for role, cells in roles.items():
            block.roles[role] = Column(role, *factorised(cells), place)
    return block


class LibfmFile(Source):
    def __init__(self, file: TextFile) -> None:
        self.path, self._file = file.path, file

    def estimate_rows(self) -> int:
        return self._file.estimate_lines()

    def blocks(self, request: Request) -> Iterator[Block]:
        line = 1
        for text in self._file.chunks():
            yield from self._even_blocks(text, line, "label" in request.roles)
            line += text.count("\n")

    def _even_blocks(self, text: str, line: int, labelled: bool) -> Iterator[Block]:
        """Halves the text until one long row no longer pads a great many short ones."""
        block = parse(text, self.path, line, labelled)
        assert block.entries is not None
        if block.size * block.entries.lengths.max(initial=0) > _MOST_SLOTS:
            lines = text.split("\n")
            half = len(lines) // 2
            yield from self._even_blocks("\n".join(lines[:half]), line, labelled)
            yield from self._even_blocks("\n".join(lines[half:]), line + half, labelled)
        elif block.size:
            yield block


def read_field_groups(path: str) -> np.ndarray:
    """libFM's group file: line `i` holds the group of feature `i`."""
    words = "".join(TextFile(path).chunks()).split()
    for position, word in enumerate(words):
        if not (word.isdecimal() and len(word) < 10):
            raise ValueError(f"{path}, line {position + 1}: {word[:40]!r} is not a group's number")
    return np.array(words, np.int64)
