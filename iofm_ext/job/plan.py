"""The plan: the value of every option for one run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from iofm_ext import models
from iofm_ext.data import Encoder, EncodeSettings, Reading
from iofm_ext.options import (
    OPTIONS,
    EncodingOptions,
    ModelOptions,
    ReadingOptions,
    RoleOptions,
    RunOptions,
    TrainSettings,
    declared_in,
)

OWN_CLASS = "class "  # in JSON, before the name of a user's own model
# For each option that a model's constructor may take, its name there.
KEYWORDS = {
    name: option.keyword or name
    for name, option in declared_in(ModelOptions).items()
    if name not in ("model", "model_options", "backend")
}


@dataclass(frozen=True)
class Plan(RunOptions, RoleOptions, ReadingOptions, EncodingOptions, ModelOptions, TrainSettings):
    """Made by `decide`. It is the `TrainSettings` of its own model too."""

    fm: Plan | None = None  # of the FM that is trained first
    count_unit: float | None = None  # the weight of one row, if the weights count rows
    observations: float = 0.0  # what the rows that are not held out are worth
    stated: Mapping[str, Any] = field(default_factory=dict)  # the options that the user gave
    unrecorded: frozenset[str] = frozenset()  # options whose values an older file did not hold

    @property
    def model_name(self) -> str:
        return self.model if isinstance(self.model, str) else self.model.__name__

    @property
    def reading(self) -> Reading:
        return Reading(**self.values(ReadingOptions))

    @property
    def encode_settings(self) -> EncodeSettings:
        columns = self.values(RoleOptions) | self.values(EncodingOptions)
        return EncodeSettings(task=self.task, **columns)

    def build(self, encoder: Encoder) -> models.Model:
        """The untrained model."""
        given = {KEYWORDS[k]: v for k, v in self.values(ModelOptions).items() if k in KEYWORDS}
        given |= {"backend": self.backend, "fieldless": encoder.fieldless}
        if encoder.table_of:
            given["table_of"] = encoder.table_of
        takes = models.option_names(self.model)
        arguments = {k: v for k, v in given.items() if k in takes} | (self.model_options or {})
        with self.seeded():
            return models.build(self.model, encoder.field_dims, **arguments)

    def describing(self, model: models.Model) -> Plan:
        """With the constructor's own defaults written out, and None for what it does not take."""
        takes, config = model.option_names(), model.config()
        found: dict[str, Any] = {
            name: config.get(keyword, getattr(self, name)) if keyword in takes else None
            for name, keyword in KEYWORDS.items()
        }
        return replace(self, **found)

    @contextmanager
    def seeded(self) -> Iterator[None]:
        """For drawing first weights. The caller's random state is left as it was."""
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.seed)
            yield

    def to_json(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in OPTIONS if name not in self.unrecorded}
        if not isinstance(self.model, str):
            options["model"] = OWN_CLASS + self.model_name
        stated = {k: options[k] if k == "model" else v for k, v in self.stated.items()}
        fm = self.fm and self.fm.to_json()
        measured = {"count_unit": self.count_unit, "observations": self.observations}
        return {"options": options, "stated": stated, "fm": fm, **measured}

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Plan:
        rest = dict(document)
        options, fm = rest.pop("options"), rest.pop("fm", None)
        unrecorded = frozenset(OPTIONS.keys() - options.keys())
        return cls(**options, **rest, fm=fm and cls.from_json(fm), unrecorded=unrecorded)
