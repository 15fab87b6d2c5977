"""Losses, as modules. `nn.functional` documents their arguments. Classes are on the last axis."""

from collections.abc import Callable, Sequence
from typing import Any

from scratchnet.nn import functional
from scratchnet.nn.functional.loss import Target
from scratchnet.nn.module import Buffer, Module
from scratchnet.schema import is_scratchnet_code, stored_as
from scratchnet.tensor import Tensor

__all__ = [
    "BCELoss", "BCEWithLogitsLoss", "CosineEmbeddingLoss", "CrossEntropyLoss", "HuberLoss",
    "KLDivLoss", "L1Loss", "MSELoss", "MarginRankingLoss", "NLLLoss", "SmoothL1Loss",
    "TripletMarginLoss",
]  # fmt: skip

type Weight = Tensor | Sequence[float] | None


class _Loss(Module):
    """Calls `function` with the constructor's `options`, which become attributes."""

    function: Callable[..., Tensor]

    def __init__(self, **options: Any) -> None:
        self._option_names = tuple(options)
        for name, value in options.items():
            is_weight = name.endswith("weight") and value is not None
            setattr(self, name, Buffer(value) if is_weight else value)
        if is_scratchnet_code(type(self)):  # a model file stores arguments as JSON
            args, kwargs = self.built_from
            self.built_from = (
                tuple(map(_to_json, args)),
                {k: _to_json(v) for k, v in kwargs.items()},
            )

    def _compute_loss(self, *inputs: Target) -> Tensor:
        return self.function(*inputs, **{name: getattr(self, name) for name in self._option_names})


def _to_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


class _TargetLoss(_Loss):
    """A loss of a prediction against its target."""

    def forward(self, input: Tensor, target: Target) -> Tensor:
        return self._compute_loss(input, target)


class _PairLoss(_Loss):
    """A loss of two inputs, and a target of 1 or −1 that relates them."""

    def __init__(self, margin: float = 0.0, *, reduction: str = "mean") -> None:
        super().__init__(margin=margin, reduction=reduction)

    def forward(self, input1: Tensor, input2: Tensor, target: Target) -> Tensor:
        return self._compute_loss(input1, input2, target)


@stored_as("CrossEntropyLoss")
class CrossEntropyLoss(_TargetLoss):
    """Softmax cross-entropy of logits [..., K], against indices [...] or probabilities [..., K]."""

    function = staticmethod(functional.cross_entropy)

    def __init__(
        self,
        weight: Weight = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(
            weight=weight, ignore_index=ignore_index, reduction=reduction,
            label_smoothing=label_smoothing,
        )  # fmt: skip


@stored_as("NLLLoss")
class NLLLoss(_TargetLoss):
    """The negative log-likelihood of indices [...], under log-probabilities [..., K]."""

    function = staticmethod(functional.nll_loss)

    def __init__(
        self, weight: Weight = None, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> None:
        super().__init__(weight=weight, ignore_index=ignore_index, reduction=reduction)


@stored_as("BCELoss")
class BCELoss(_TargetLoss):
    """Binary cross-entropy of probabilities."""

    function = staticmethod(functional.binary_cross_entropy)

    def __init__(self, weight: Weight = None, *, reduction: str = "mean") -> None:
        super().__init__(weight=weight, reduction=reduction)


@stored_as("BCEWithLogitsLoss")
class BCEWithLogitsLoss(_TargetLoss):
    """Binary cross-entropy of logits."""

    function = staticmethod(functional.binary_cross_entropy_with_logits)

    def __init__(
        self, weight: Weight = None, *, reduction: str = "mean", pos_weight: Weight = None
    ) -> None:
        super().__init__(weight=weight, reduction=reduction, pos_weight=pos_weight)


@stored_as("KLDivLoss")
class KLDivLoss(_TargetLoss):
    """The Kullback–Leibler divergence of log-probabilities, with `reduction="batchmean"`."""

    function = staticmethod(functional.kl_div)

    def __init__(self, *, reduction: str = "mean", log_target: bool = False) -> None:
        super().__init__(reduction=reduction, log_target=log_target)


@stored_as("MSELoss")
class MSELoss(_TargetLoss):
    """The squared error."""

    function = staticmethod(functional.mse_loss)

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)


@stored_as("L1Loss")
class L1Loss(_TargetLoss):
    """The absolute error."""

    function = staticmethod(functional.l1_loss)

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__(reduction=reduction)


@stored_as("SmoothL1Loss")
class SmoothL1Loss(_TargetLoss):
    """The absolute error, made quadratic below `beta`."""

    function = staticmethod(functional.smooth_l1_loss)

    def __init__(self, *, reduction: str = "mean", beta: float = 1.0) -> None:
        super().__init__(reduction=reduction, beta=beta)


@stored_as("HuberLoss")
class HuberLoss(_TargetLoss):
    """Half the squared error, made linear above `delta`."""

    function = staticmethod(functional.huber_loss)

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        super().__init__(reduction=reduction, delta=delta)


@stored_as("MarginRankingLoss")
class MarginRankingLoss(_PairLoss):
    """A hinge loss on the order of two scores."""

    function = staticmethod(functional.margin_ranking_loss)


@stored_as("CosineEmbeddingLoss")
class CosineEmbeddingLoss(_PairLoss):
    """A loss on the cosine similarity of matching and non-matching embeddings [N, D]."""

    function = staticmethod(functional.cosine_embedding_loss)


@stored_as("TripletMarginLoss")
class TripletMarginLoss(_Loss):
    """A hinge loss that keeps each anchor [N, D] nearer to its positive than to its negative."""

    function = staticmethod(functional.triplet_margin_loss)

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        *,
        reduction: str = "mean",
    ) -> None:
        super().__init__(margin=margin, p=p, eps=eps, swap=swap, reduction=reduction)

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        return self._compute_loss(anchor, positive, negative)
