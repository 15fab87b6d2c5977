"""Traffic-sign classifiers, with an architecture found by a genetic search."""

from typing import TYPE_CHECKING

from ..common import lazy_exports

if TYPE_CHECKING:
    from .architecture_search import search
    from .dataset import download_gtsrb, open_signs
    from .evaluation import evaluate
    from .inference import load_model, predict
    from .training import train
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = ["download_gtsrb", "evaluate", "load_model", "open_signs", "predict", "search", "train"]
