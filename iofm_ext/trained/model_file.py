"""The model file: one safetensors file with the weights, the encoder and a JSON description."""

from dataclasses import asdict, replace
from typing import Any

import torch

from iofm_ext.data import Encoder
from iofm_ext.data.catalogue import Catalogue
from iofm_ext.job import Output, Plan, TrainedModel
from iofm_ext.job.plan import OWN_CLASS
from iofm_ext.models import Model
from iofm_ext.trained.migration import from_format_1
from iofm_ext.trained.predictor import Predictor
from iofm_ext.training import History, storage
from iofm_ext.training.access import Readers
from iofm_ext.training.crosses.cells import Crosses
from iofm_ext.training.evidence import Evidence
from iofm_ext.version import __version__

KIND = "model"


def save(trained: TrainedModel, path: storage.PathLike) -> None:
    """Write atomically: whatever happens, `path` holds the earlier file or the whole new one."""
    encoding, arrays = trained.encoder.state()
    # Copies, if a user's model has one tensor under two names: safetensors refuses that.
    own = not isinstance(trained.plan.model, str)
    weights = trained.model.state_dict().items()
    tensors = {f"weights/{name}": t.clone() if own else t for name, t in weights}
    tensors |= {f"encoder/{name}": torch.from_numpy(a.copy()) for name, a in arrays.items()}
    document: dict[str, Any] = {
        "written_by": f"iofm_ext {__version__}",
        "plan": trained.plan.to_json(),
        "encoder": encoding,
        "output": asdict(trained.output),
        "history": trained.history.to_json(),
    }
    if evidence := trained.evidence:
        document["observations"] = evidence.observations
        tensors |= {f"evidence/{name}": held for name, held in evidence.curvatures.items()}
    if trained.catalogue:
        document["catalogue"], arrays = trained.catalogue.state()
        tensors |= {f"catalogue/{name}": torch.from_numpy(a.copy()) for name, a in arrays.items()}
    if trained.crosses:
        arrays = trained.crosses.arrays()
        tensors |= {f"crosses/{name}": torch.from_numpy(a.copy()) for name, a in arrays.items()}
    storage.save(path, KIND, storage.FORMAT, tensors, document, trained.readers)


def load(path: storage.PathLike, model_class: type[Model] | None = None) -> Predictor:
    """Read a model onto the CPU. A file never names code to run, so a user's class is passed in."""
    tensors, document = storage.load(path, KIND, storage.FORMAT)

    def part(prefix: str) -> dict[str, Any]:
        return {k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)}

    try:
        arrays = {name: tensor.numpy() for name, tensor in part("encoder/").items()}
        if storage.version_of(path, KIND) == 1:
            document, arrays = from_format_1(document, arrays)
        encoder = Encoder.from_state(document["encoder"], arrays)
        plan = _with_class(Plan.from_json(document["plan"]), model_class)
        model = replace(plan, backend="auto").build(encoder)  # a backend belongs to a machine
        model.load_state_dict(part("weights/"), assign=isinstance(plan.model, str))
        output, history = Output(**document["output"]), History.from_json(document["history"])
        catalogue = None
        if plan.task == "recommend":
            arrays = {name: tensor.numpy() for name, tensor in part("catalogue/").items()}
            catalogue = Catalogue.from_state((document["catalogue"], arrays))
        arrays = {name: tensor.numpy() for name, tensor in part("crosses/").items()}
        crosses = Crosses(**arrays) if arrays else None
    except (KeyError, TypeError, ValueError, RuntimeError) as error:
        reason = " ".join(str(error).split())[:200]
        raise ValueError(f"{path} holds no model that this iofm_ext can build: {reason}") from None
    curvatures = part("evidence/")
    evidence = Evidence(document["observations"], curvatures) if curvatures else None
    readers = Readers.of(path)
    parts = plan, model.eval(), encoder, output, history, readers, evidence, catalogue, crosses
    return Predictor.of(TrainedModel(*parts))


def _with_class(plan: Plan, model_class: type[Model] | None) -> Plan:
    if not plan.model.startswith(OWN_CLASS):
        if model_class is not None:
            raise ValueError(f"it is the built-in {plan.model}, so leave out `model`")
        return plan
    name = plan.model.removeprefix(OWN_CLASS)
    if getattr(model_class, "__name__", None) != name:  # another class may fit the same weights
        raise ValueError(f"it needs its own class, as in iofm_ext.load(path, model={name})")
    return replace(plan, model=model_class)
