"""The backbones with an eighth of their channels, so that a test can afford to train them."""

import inspect

from scratchnet import nn

COVARIANCE_FEATURES = {c * (c + 1) // 2: (c // 8) * (c // 8 + 1) // 2 for c in (256, 512)}


def narrow_channels(channels):
    """Divide a multiple of 16, or a covariance's feature count, as if channels were an eighth."""
    return COVARIANCE_FEATURES.get(channels) or (channels // 8 if channels % 16 == 0 else channels)


def patch_narrow_layers(patch):
    """Make new convolutions and linear layers narrow, through the MonkeyPatch `patch`."""
    for cls in nn.ConvNorm, nn.Conv2d, nn.Linear:
        patch.setattr(cls, "__init__", _wrap_constructor(cls.__init__))


def _wrap_constructor(constructor):
    constructor = inspect.unwrap(constructor)  # so that narrowing twice changes nothing
    signature = inspect.signature(constructor)

    def __init__(*args, **kwargs):
        bound = signature.bind(*args, **kwargs)
        for name in [*signature.parameters][1:3]:  # the input and output channels or features
            bound.arguments[name] = narrow_channels(bound.arguments[name])
        constructor(*bound.args, **bound.kwargs)

    __init__.__wrapped__ = constructor  # so that a model file describes it as usual
    return __init__
