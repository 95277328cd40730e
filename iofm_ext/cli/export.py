"""`iofm export`."""

from argparse import Namespace

from iofm_ext.cli.files import check_outputs
from iofm_ext.trained import model_file
from iofm_ext.trained.export import encoding_path, export_onnx


def run(arguments: Namespace) -> None:
    out = arguments.out or f"{arguments.model}.onnx"
    check_outputs([out, encoding_path(out)], [arguments.model])
    error = export_onnx(model_file.load(arguments.model), out)
    print(f"saved {out}, and its encoding as {encoding_path(out)}")
    print(f"onnxruntime gives the same raw scores to within {error:.1e}")
