"""CRC-32 of text.

ONNX has no op that reads a string's bytes, but `Unique` sorts strings. So a loop finds each next
byte by sorting the text among what is known of it, followed by each byte that could come next.
"""

import zlib

import numpy as np

from iofm_ext.graph.builder import Graph, Value

_ONES = 2**32 - 1
_BYTES = np.array([bytes([byte]) for byte in range(256)], object)
_TABLE = np.array([zlib.crc32(byte, _ONES) ^ _ONES for byte in _BYTES])


def crc32(texts: Value) -> Value:
    """int64, as `zlib.crc32` of the UTF-8. Empty texts cost next to nothing."""
    graph, flat = texts.graph, texts.reshape(-1)
    at = (~flat.equals("")).op("NonZero", dtype=np.int64).reshape(-1)
    sums = graph.constant(_ONES).op("Expand", flat.op("Shape", dtype=np.int64))
    known = graph.constant("", object).op("Expand", at.op("Shape"))
    state = [sums, at, flat.take(at), known]
    results = [graph.value(value.dtype) for value in state]
    most_turns = graph.constant(np.iinfo(np.int64).max)
    graph.make(results, "Loop", [most_turns, _any(at), *state], body=_one_byte(graph))
    return results[0].op("BitwiseXor", _ONES).shaped_as(texts)


def _any(at: Value) -> Value:
    return at.op("Size") > 0


def _one_byte(graph: Graph) -> object:
    """The loop's body. `at`, `texts` and `known` hold only the texts that have bytes left."""
    turn, goes_on = graph.value(np.int64), graph.value(np.bool_)
    state = sums, at, texts, known = [graph.value(t) for t in (np.int64, np.int64, object, object)]
    letters = graph.constant(_BYTES)  # flat: onnxruntime cannot gather whole rows of strings
    high = _last_reached(texts, known, graph.constant(_BYTES[::16])) * 16
    byte = high + _last_reached(texts, known, letters.take(high.unsqueeze(1) + np.arange(16)))
    known = known.op("StringConcat", letters.take(byte))

    before = sums.take(at)
    entry = graph.constant(_TABLE).take(before.op("BitwiseXor", byte).op("BitwiseAnd", 255))
    sums = sums.op("ScatterElements", at, entry.op("BitwiseXor", before / 256))
    left = ~known.equals(texts)
    rest = [value.op("Compress", left, axis=0) for value in (at, texts, known)]
    inputs = [turn.info([]), goes_on.info([]), *(value.info([None]) for value in state)]
    return graph.proto(inputs, {_any(rest[0]): [], **{value: [None] for value in (sums, *rest)}})


def _last_reached(texts: Value, known: Value, guesses: Value) -> Value:
    """For each text, the last of 16 rising bytes which, after `known`, do not sort above it."""
    graph = texts.graph
    tried = graph.concat([texts.unsqueeze(1), known.unsqueeze(1).op("StringConcat", guesses)], 1)
    results = [graph.value(dtype) for dtype in (object, np.int64, np.int64)]
    graph.make(results, "Unique", [tried], sorted=1)
    ranks = results[2].reshape(-1, 17)
    return (ranks.take([0], 1) >= ranks).to(np.int64).sum(1) - 2
