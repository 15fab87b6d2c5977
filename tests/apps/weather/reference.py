"""An ensemble's members run one at a time: the reference for its fused paths."""

import numpy as np

from scratchnet.training.scoring import classify


def classify_with_each_member(ensemble, pixels):
    """Return probabilities [members, N, K]."""
    return np.stack([classify(member, pixels) for member in ensemble.members.values()])
