"""A run's optimizer: each weight's decay, and its pace, which multiplies the learning rate."""

from typing import Any

from torch import Tensor

from iofm_ext.models import Model
from iofm_ext.models.attention import PairAttention
from iofm_ext.optim import Adagrad, Adam
from iofm_ext.training.settings import TrainSettings


def paces(model: Model, settings: TrainSettings) -> dict[Tensor, float]:
    """Of each weight that is trained."""
    layers = [module for module in model.modules() if isinstance(module, PairAttention)]
    aware = {weight for layer in layers for weight in layer.aware.parameters()}
    trained = (weight for weight in model.parameters() if weight.requires_grad)
    return {weight: settings.aware_rate if weight in aware else 1.0 for weight in trained}


def build_optimizer(model: Model, settings: TrainSettings) -> Adagrad | Adam:
    """Tables and weight matrices each get their decay; biases and other vectors get none."""
    tables = {table.weight for table in model.tables()}
    alike: dict[tuple[float, float], list[Tensor]] = {}
    for weight, pace in paces(model, settings).items():
        decay = settings.weight_decay if weight.dim() > 1 else 0.0
        decay = settings.table_decay if weight in tables else decay
        alike.setdefault((decay, pace), []).append(weight)
    groups = [
        {"params": weights, "weight_decay": decay, "pace": pace}
        for (decay, pace), weights in alike.items()
    ]
    return optimizer_for(groups, settings)


def group_rate(group: dict[str, Any], rate: float) -> float:
    return rate * group["pace"]


def optimizer_for(groups: list[dict[str, Any]], settings: TrainSettings) -> Adagrad | Adam:
    rate = settings.first_learning_rate
    groups = [group | {"lr": group_rate(group, rate)} for group in groups]
    if settings.optimizer == "adam":
        return Adam(groups, rate)
    return Adagrad(groups, rate, initial_accumulator_value=settings.initial_accumulator)
