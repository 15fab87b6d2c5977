"""The CUDA back end: the kernels in `kernels/`, on CuPy arrays.

In mixed precision, convolutions and attention return float16, as does a linear layer that widens
tokens; norms and pooling keep their input's dtype; and parameters, their gradients, statistics,
other linear layers' outputs and the loss are float32.
An operation with no kernel runs as the portable primitive, through CuPy.
"""

from scratchnet.backends.cuda.batch_norm import BatchNormMixin
from scratchnet.backends.cuda.elementwise import ElementwiseMixin
from scratchnet.backends.cuda.indexing import IndexingMixin
from scratchnet.backends.cuda.optimizers import OptimizerMixin
from scratchnet.backends.cuda.pooling import CovarianceMixin, PoolingMixin
from scratchnet.backends.cuda.transformer import TransformerMixin
from scratchnet.backends.cuda.vision import AugmentMixin, DetectionMixin


class CudaBackend(
    BatchNormMixin,
    PoolingMixin,
    CovarianceMixin,
    DetectionMixin,
    ElementwiseMixin,
    IndexingMixin,
    TransformerMixin,
    AugmentMixin,
    OptimizerMixin,
):
    """The back end for one NVIDIA GPU. See `CudaDevice` for the constructor's arguments."""
