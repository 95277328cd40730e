"""What a run leaves."""

from dataclasses import dataclass

from iofm_ext.data import Encoder
from iofm_ext.data.catalogue import Catalogue
from iofm_ext.job.output import Output
from iofm_ext.job.plan import Plan
from iofm_ext.models import Model
from iofm_ext.training import History
from iofm_ext.training.access import Readers
from iofm_ext.training.crosses.cells import Crosses
from iofm_ext.training.evidence import Evidence


@dataclass
class TrainedModel:
    plan: Plan
    model: Model
    encoder: Encoder
    output: Output
    history: History
    readers: Readers  # of the files that it came from, whose ids its vocabulary holds
    evidence: Evidence | None = None  # a file of format 1 has none
    catalogue: Catalogue | None = None  # a recommender's
    crosses: Crosses | None = None  # blended with the network's scores, before `output`

    @property
    def observations(self) -> float:
        """What all its training rows are worth. A file of format 1 tells only its steps."""
        if self.evidence:
            return self.evidence.observations
        steps = self.history.best.step / self.history.best.epoch  # in an epoch
        return steps * (self.plan.batch_size or min(max(4 * steps, 32), 4096))
