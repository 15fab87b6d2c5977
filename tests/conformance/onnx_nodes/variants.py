"""What marks a node case as a variant of its operator that scratchnet's API doesn't have."""


class UnsupportedVariant(Exception):
    pass


def require(condition, variant):
    """Exclude the current case as `variant` unless `condition` holds."""
    if not condition:
        raise UnsupportedVariant(variant)
