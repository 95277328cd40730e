"""From torch to ONNX."""

import copy
import logging
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from iofm_ext.models import Model


def plain_copy(model: Model) -> Model:
    """On the CPU, and without kernels."""
    model = copy.deepcopy(model).cpu()
    model.use_backend("reference")
    return model


def traced(
    module: nn.Module, example: Sequence[Tensor], axes: dict[int, Any], **options: Any
) -> onnx.ModelProto:
    """`axes` are free in every input."""
    before = logging.root.manager.disable
    # The exporter's remarks are about its own internals; the result is checked instead.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            shapes: Any = torch.export.ShapesCollection()
            for tensor in example:
                shapes[tensor] = axes
            program: Any = torch.onnx.export(
                module.eval(), tuple(example), dynamic_shapes=shapes, verbose=False, **options
            )
    finally:
        logging.disable(before)
    return program.model_proto
