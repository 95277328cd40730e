"""Options and data -> a plan -> a trained model."""

from iofm_ext.job.decide import Job, decide
from iofm_ext.job.output import Output
from iofm_ext.job.plan import Plan
from iofm_ext.job.result import TrainedModel
from iofm_ext.job.resuming import checkpoint_files
from iofm_ext.job.stages import run

__all__ = ["Job", "Output", "Plan", "TrainedModel", "checkpoint_files", "decide", "run"]
