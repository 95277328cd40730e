"""What a trained model does: score, rank, explain, export and save."""

from iofm_ext.trained.predictor import Predictor, Ranking

__all__ = ["Predictor", "Ranking"]
