"""The portable back end: the reference implementation that the fast ones are tested against.

Images are NHWC, [N, H, W, C], and convolution weights are [kH, kW, C / groups, K]. A primitive
never writes to its arguments unless its docstring says so.
"""

from scratchnet.backends.portable.augment import AugmentOps
from scratchnet.backends.portable.conv import ConvOps
from scratchnet.backends.portable.covariance import CovarianceOps
from scratchnet.backends.portable.detection import DetectionOps
from scratchnet.backends.portable.optimizers import OptimizerOps
from scratchnet.backends.portable.resampling import ResamplingOps
from scratchnet.backends.portable.transformer import TransformerOps
from scratchnet.backends.portable.warping import WarpingOps


class Backend(
    AugmentOps,
    ConvOps,
    CovarianceOps,
    DetectionOps,
    OptimizerOps,
    ResamplingOps,
    WarpingOps,
    TransformerOps,
):
    """The portable back end, and the base class of the others. It also works in float64."""
