"""ONNX export in standard ops, checked against onnxruntime. It needs the `onnx` extra."""

import json
from pathlib import Path

from iofm_ext.extras import require
from iofm_ext.trained.predictor import Predictor
from iofm_ext.training.storage import PathLike, atomic_path

_MOST_BYTES = 2**31 - 2**24  # protobuf's limit on one file, less room for the graph


def encoding_path(path: PathLike) -> Path:
    """Where the description of the encoding goes, beside a graph that takes encoded rows."""
    return Path(f"{path}.json")


def export_onnx(predictor: Predictor, path: PathLike, encoded: bool = False) -> float:
    """Write the graph, once it is checked. Returns onnxruntime's largest error in the raw score."""
    if predictor.task == "recommend":
        raise ValueError(
            "a recommender cannot be exported: a graph would lack users' histories; "
            "serve the lists that `iofm recommend` writes"
        )
    for module in ("onnxruntime", "onnxscript"):
        require(module, "onnx")
    from iofm_ext.trained.export import check, encoded_graph, raw_graph  # which import those

    size = sum(tensor.nbytes for tensor in predictor.model.state_dict().values())
    if size > _MOST_BYTES:
        raise ValueError(f"the weights take {size / 2**30:.1f} GiB, but an ONNX file holds 2 GiB")
    graph = (encoded_graph if encoded else raw_graph).build(predictor).SerializeToString()
    session = check.session_of(graph)
    error = (check.on_ids if encoded else check.on_cells)(predictor, session)
    with atomic_path(path, predictor.readers) as graph_file:
        graph_file.write_bytes(graph)
        if encoded:
            inputs = {given.name: given.shape for given in session.get_inputs()}
            description = {"task": predictor.task, "inputs": inputs, **predictor.encoder.describe()}
            with atomic_path(encoding_path(path), predictor.readers) as encoding_file:
                encoding_file.write_text(json.dumps(description), encoding="utf-8")
    return error
