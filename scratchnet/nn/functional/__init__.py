"""Layers and losses as functions of tensors. Images are [N, H, W, C]."""

from scratchnet.nn.functional.activation import *
from scratchnet.nn.functional.conv import *
from scratchnet.nn.functional.dense import *
from scratchnet.nn.functional.loss import *
from scratchnet.nn.functional.normalization import *
from scratchnet.nn.functional.padding import *
from scratchnet.nn.functional.pooling import *
from scratchnet.nn.functional.transformer import *
from scratchnet.nn.functional.upsampling import *
from scratchnet.nn.functional.warping import *
