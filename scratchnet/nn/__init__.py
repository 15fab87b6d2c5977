"""Layers, blocks and losses, in the families of `torch.nn`. Images are [N, H, W, C] throughout."""

from scratchnet.nn import functional, init, utils
from scratchnet.nn.activation import *
from scratchnet.nn.attention import *
from scratchnet.nn.container import *
from scratchnet.nn.conv import *
from scratchnet.nn.dense import *
from scratchnet.nn.embedding import *
from scratchnet.nn.folding import fold as fold
from scratchnet.nn.functional import avg_pool2d as avg_pool2d
from scratchnet.nn.functional import conv2d as conv2d
from scratchnet.nn.functional import cross_entropy as cross_entropy
from scratchnet.nn.functional import linear as linear
from scratchnet.nn.functional import max_pool2d as max_pool2d
from scratchnet.nn.init import seeded as seeded
from scratchnet.nn.loss import *
from scratchnet.nn.module import *
from scratchnet.nn.normalization import *
from scratchnet.nn.padding import *
from scratchnet.nn.pooling import *
from scratchnet.nn.transformer import *
from scratchnet.nn.upsampling import *
