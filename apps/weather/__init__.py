"""Road-weather classification by a voting ensemble of fine-tuned networks."""

from typing import TYPE_CHECKING

from ..common import lazy_exports

if TYPE_CHECKING:
    from .distillation import distill
    from .evaluation import evaluate
    from .gradcam import explain
    from .inference import load_model, predict, predict_weather
    from .training import train
    from .voting import vote
else:
    __getattr__, __dir__ = lazy_exports(__name__)

__all__ = [
    "distill",
    "evaluate",
    "explain",
    "load_model",
    "predict",
    "predict_weather",
    "train",
    "vote",
]
