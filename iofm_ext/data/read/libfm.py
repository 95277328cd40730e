"""libFM, libsvm and libffm text: `label index:value ...` or `label field:index:value ...`.

The parser works on whole arrays of bytes and tokens; Python never visits a line.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from iofm_ext.data.limits import MAX_INDEX, MAX_ROW_FEATURES
from iofm_ext.data.read.blocks import Block, Column, Entries, Place, factorised
from iofm_ext.data.read.source import Request, Source
from iofm_ext.data.read.text import TextFile

_MOST_SLOTS = 2**23  # of a block, once its rows are padded to the longest
_EXACT_DIGITS = 15
_LONGEST_NUMBER = 64
_QID = -1.0  # what the word "qid" counts as, where an index would be
_COMMENT = re.compile(r"#.*")
_ROW = re.compile(r"\s*([-+.\deE]+\s+)?(qid|\d+):(?!:)[-+.\deE:]*(\s|$)")
_NEWLINE, _COLON, _SPACE, _ZERO = b"\n: 0"


def looks_like_libfm(head: str) -> bool:
    lines = (line for line in _COMMENT.sub("", head).splitlines() if re.search(r"[^-+.\d\s]", line))
    return bool(_ROW.match(next(lines, "")))


@dataclass
class _Tokens:
    """The runs of bytes between spaces and colons."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    path: str
    first_line: int

    def error(self, offset: int, problem: str) -> ValueError:
        """An error about the entry around a byte."""
        text = self.data.tobytes()
        line = self.first_line + text.count(b"\n", 0, offset)
        before = re.split(rb"\s", text[max(offset - 40, 0) : offset])[-1]
        entry = (before + re.split(rb"\s", text[offset : offset + 40])[0]).decode(errors="replace")
        return ValueError(f"{self.path}, line {line}: {entry!r} {problem}")

    def check(self, wrong: np.ndarray, tokens: np.ndarray, problem: str) -> None:
        if wrong.any():
            raise self.error(int(self.starts[tokens[wrong.argmax()]]), problem)

    def numbers(self) -> np.ndarray:
        """Each token as float64: NaN if it is no number."""
        lengths = self.ends - self.starts
        numbers = np.zeros(len(lengths))
        plain = lengths <= _EXACT_DIGITS
        rest = np.flatnonzero(plain)
        for place in range(_EXACT_DIGITS):
            digits = self.data[self.ends[rest] - 1 - place] - _ZERO  # wraps, so a sign exceeds 9
            numbers[rest] += digits * 10.0**place
            plain[rest[digits > 9]] = False
            rest = rest[(lengths[rest] > place + 1) & (digits <= 9)]
        numbers[~plain] = self._general_numbers(np.flatnonzero(~plain))
        return numbers

    def words(self, tokens: np.ndarray) -> np.ndarray:
        starts, lengths = self.starts[tokens], (self.ends - self.starts)[tokens]
        self.check(lengths > _LONGEST_NUMBER, tokens, "is too long for a number")
        places = np.arange(lengths.max(initial=1))
        letters = self.data.take(starts[:, None] + places, mode="clip")
        return (letters * (places < lengths[:, None])).view(f"S{len(places)}")[:, 0]

    def _general_numbers(self, tokens: np.ndarray) -> np.ndarray:
        words = self.words(tokens)
        try:
            return words.astype(np.float64)
        except ValueError:
            return np.array([_number(word) for word in words.tolist()])


def _number(word: bytes) -> float:
    try:
        return float(word)
    except ValueError:
        return _QID if word == b"qid" else np.nan


def _tokenise(text: str, path: str, first_line: int) -> _Tokens:
    if "#" in text:
        text = _COMMENT.sub("", text)
    data = np.frombuffer(f" {text}\n".encode(), np.uint8)
    inside = (data > _SPACE) & (data != _COLON)
    edges = np.flatnonzero(inside[1:] != inside[:-1]) + 1
    tokens = _Tokens(data, edges[::2].copy(), edges[1::2].copy(), path, first_line)
    stray = (data[1:-1] == _COLON) & ~(inside[:-2] & inside[2:])
    if stray.any():
        raise tokens.error(int(stray.argmax()) + 1, "lacks a number beside its colon")
    odd = (data == ord("_")) | (data < ord("\t"))  # float() would take 1_0
    if odd.any():
        raise tokens.error(int(odd.argmax()), "is not a number")
    return tokens


def parse(text: str, path: str, first_line: int = 1, labelled: bool = True) -> Block:
    """Whole lines as a block. Labels may be left out unless `labelled`."""
    tokens = _tokenise(text, path, first_line)
    numbers = tokens.numbers()
    tokens.check(~np.isfinite(numbers), np.arange(len(numbers)), "is not a finite number")

    # An item is a label, or an entry of two or three tokens; it is known by its first token.
    items = np.flatnonzero(tokens.data[tokens.starts - 1] != _COLON)
    parts = np.diff(items, append=len(numbers))
    line_ends = np.searchsorted(tokens.starts[items], np.flatnonzero(tokens.data == _NEWLINE))
    per_line = np.diff(line_ends, prepend=0)
    lines = np.flatnonzero(per_line)
    firsts = (line_ends - per_line)[lines]
    row_of = np.repeat(np.arange(len(lines)), per_line[lines])

    is_qid = tokens.data[tokens.starts[items]] == ord("q")
    tokens.check(is_qid & (parts != 2), items, "is not qid:number")
    is_entry = ~is_qid
    is_entry[firsts[parts[firsts] == 1]] = False
    place = Place(path, lines=lines + first_line)
    entries = _entries(tokens, numbers, items[is_entry], parts[is_entry])
    entries.lengths = np.bincount(row_of[is_entry], minlength=len(lines))
    block = Block(len(lines), place, entries=entries)
    if entries.lengths.max(initial=0) > MAX_ROW_FEATURES:
        where = place.of(int(entries.lengths.argmax()))
        raise ValueError(f"{where}: a row may have at most {MAX_ROW_FEATURES:,} features")

    if labelled:
        tokens.check(parts[firsts] != 1, items[firsts], "stands where the label should be")
        roles = {"label": numbers[items[firsts]]}
        if is_qid.any():
            with_qid = np.bincount(row_of[is_qid], minlength=len(lines))
            tokens.check(
                with_qid != 1, items[firsts], "must be followed by one qid, as in other rows"
            )
            roles["group"] = tokens.words(items[is_qid] + 1)  # a float would merge long ids
        for role, cells in roles.items():
            block.roles[role] = Column(role, *factorised(cells), place)
    return block


def _entries(tokens: _Tokens, numbers: np.ndarray, at: np.ndarray, parts: np.ndarray) -> Entries:
    with_fields = len(parts) > 0 and parts[0] == 3
    form = "field:index:value" if with_fields else "index:value"
    tokens.check(parts != 2 + with_fields, at, f"is not {form}")

    def whole(offset: int, name: str, limit: int) -> np.ndarray:
        found = numbers[at + offset]
        tokens.check((found < 0) | (found != np.rint(found)), at, f"needs a whole {name} from 0 up")
        tokens.check(found > limit, at, f"has its {name} past the limit of {limit:,}")
        return found.astype(np.int64)

    fields = whole(0, "field", MAX_INDEX // 2) if with_fields else None
    indexes, values = whole(int(with_fields), "index", MAX_INDEX), numbers[at + 1 + with_fields]
    tokens.check(np.abs(values) > np.finfo(np.float32).max, at, "has a value too large for float32")
    return Entries(np.empty(0), indexes, values.astype(np.float32), fields)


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
