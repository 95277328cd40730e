"""`iofm export`."""

from argparse import Namespace

from iofm_ext.cli.files import check_outputs
from iofm_ext.trained import model_file
from iofm_ext.trained.export import encoding_path, export_onnx


def run(arguments: Namespace) -> None:
    out, encoded = arguments.out or f"{arguments.model}.onnx", arguments.encoded
    check_outputs([out, encoding_path(out)] if encoded else [out], [arguments.model])
    error = export_onnx(model_file.load(arguments.model), out, encoded)
    print(f"saved {out}" + f", and its encoding as {encoding_path(out)}" * encoded)
    print(f"onnxruntime gives the same raw scores to within {error:.1e}")
