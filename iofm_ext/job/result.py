"""What a run leaves."""

from dataclasses import dataclass

from iofm_ext.data import Encoder
from iofm_ext.job.output import Output
from iofm_ext.job.plan import Plan
from iofm_ext.models import Model
from iofm_ext.training import History
from iofm_ext.training.access import Readers


@dataclass
class TrainedModel:
    plan: Plan
    model: Model
    encoder: Encoder
    output: Output
    history: History
    readers: Readers  # of the files that it came from, whose ids its vocabulary holds
