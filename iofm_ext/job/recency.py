"""How quickly items go out of fashion, as news does. The validation lists tell."""

import math
from dataclasses import replace

from iofm_ext.job.dataset import Split
from iofm_ext.job.plan import Plan
from iofm_ext.models import Model
from iofm_ext.training.retrieval import Sides
from iofm_ext.training.top_metrics import TopValidation

_STEP, _SHORTEST = 4, 50  # events


def half_life(model: Model, split: Split, plan: Plan, earlier: int | None) -> int | None:
    """For `Catalogue`. The `earlier` one stays, unless another is better beyond chance."""
    positives = split.positives
    if positives is None or (lists := positives.lists) is None or not positives.catalogue.timed:
        return earlier

    def ndcg(events: int | None) -> float:
        catalogue = replace(positives.catalogue, half_life=events)
        sides = Sides(model, split.encoder, catalogue, plan.history_length, model.bias.device)
        return TopValidation(lists, sides).measure(model)["ndcg"]

    found = {events: ndcg(events) for events in dict.fromkeys((None, earlier))}
    events, last = int(positives.catalogue.popularity.sum()), found[None]
    while (events := events // _STEP) >= _SHORTEST:
        found[events] = ndcg(events)
        if found[events] < 0.9 * last:
            break
        last = found[events]
    best = max(found, key=found.__getitem__)
    by_chance = math.sqrt(found[best] / len(lists.queries))  # at least a standard error
    return best if found[best] > found[earlier] + by_chance else earlier
