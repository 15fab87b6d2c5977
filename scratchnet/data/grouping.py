"""Grouping the samples that must stay on one side of a split: tracks, cameras, near-duplicates.

Each criterion gives every sample a key, and the groups are the connected components of equal keys.
Near-duplicates are clustered by their thumbnails, with locality-sensitive hashing in large sets.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from scratchnet.data import is_legacy
from scratchnet.data.cache import Pixels
from scratchnet.data.fingerprints import generate_constants, iterate_sort_keys
from scratchnet.errors import InputError

# For each criterion, by its name in messages, a key for each sample. None equals no other key.
GroupKeys = dict[str, Sequence[Hashable]]
KeyFunctions = Mapping[str, Callable[[], Sequence[Hashable]]]

TRACKS, CAMERAS, NEAR_DUPLICATES = "tracks", "subdirectories", "near-duplicate images"
_CRITERIA = {
    "auto": (TRACKS, CAMERAS, NEAR_DUPLICATES),
    "track": (TRACKS,),
    "folder": (CAMERAS,),
    "similar": (NEAR_DUPLICATES,),
    "none": (),
}

MIN_CORRELATION = 0.99  # between the thumbnails of near-duplicate images
MAX_EXHAUSTIVE_COUNT = 8192  # Up to here, comparing all pairs costs no more than hashing.

_THUMBNAIL_SIDE = 16
_MAX_DISTANCE = (2 - 2 * MIN_CORRELATION) ** 0.5 + 1e-3  # with a margin for rounding
_BLOCK_ROWS, _BLOCK_COLUMNS = 256, 4096  # of the correlation matrix, computed at once
_HASH_BITS, _ROUND_COUNT, _BUCKET_SIZE = 256, 20, 64
_CHUNK_SIZE = 16 * _BUCKET_SIZE  # thumbnails that stay in the cache together


def check_group_by(group_by: str) -> None:
    """Raise InputError unless `group_by` is a known name or a regular expression with a group."""
    try:
        if group_by in _CRITERIA or re.compile(group_by).groups:
            return
    except re.error:
        pass
    raise InputError(
        f"can't group by `{group_by}`; choose from {', '.join(_CRITERIA)}, or give a regular "
        "expression that captures the group from a path, such as `(cam[0-9]+)_`"
    )


def get_criteria(group_by: str) -> tuple[str, ...]:
    """Return which of `TRACKS`, `CAMERAS` and `NEAR_DUPLICATES` the option `group_by` selects."""
    return _CRITERIA.get(group_by, ())


def compute_group_keys(group_by: str, paths: Sequence[str], functions: KeyFunctions) -> GroupKeys:
    """Return the keys of the criteria that `group_by` selects.

    Args:
        group_by: `auto`, `track`, `folder`, `similar`, `none`, or a regular expression whose
            captured groups are the key of a path.
        paths: The path of each of the N samples.
        functions: For each criterion that the data set has, a function that returns N keys.
    """
    if group_by in _CRITERIA:
        return {name: functions[name]() for name in _CRITERIA[group_by] if name in functions}
    matches = [re.search(group_by, path) for path in paths]
    if not any(matches):
        raise InputError(f"`{group_by}` matches no path, such as {paths[0]}; correct it")
    return {f"matches of `{group_by}`": [match.groups() if match else None for match in matches]}


def find_groups(group_keys: GroupKeys, sample_count: int) -> tuple[list[list[int]], list[str]]:
    """Return the sample indices of each group, and the criteria that merged any two groups."""
    clusters, used_criteria = np.arange(sample_count), []
    for criterion, keys in group_keys.items():
        firsts: dict[Hashable, int] = {}
        links = [i if key is None else firsts.setdefault(key, i) for i, key in enumerate(keys)]
        if (clusters != clusters[links]).any():
            _merge_clusters(clusters, np.arange(sample_count), np.array(links))
            used_criteria.append(criterion)
    groups = defaultdict(list)
    for index, cluster in enumerate(clusters.tolist()):
        groups[cluster].append(index)
    return [*groups.values()], used_criteria


def cluster_images(pixels: Pixels, labels: NDArray[np.int64]) -> list[int]:
    """Return, for each of `pixels` [N, S, S, 3], the first index of its near-duplicate cluster.

    Only images with the same value in `labels` [N] are compared.
    """
    clusters = np.arange(len(labels))
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        chunks = np.array_split(indices, 1 + len(indices) // _BLOCK_ROWS)
        thumbnails = np.concatenate([make_thumbnails(pixels[chunk]) for chunk in chunks])
        clusters[indices] = indices[cluster_thumbnails(thumbnails)]
    return [*clusters.tolist()]


def make_thumbnails(pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return gray thumbnails [N, 256] of `pixels` [N, S, S, 3], or [N, S²] if S < 16.

    Each has mean 0 and norm 1, so the dot product of two is their correlation.
    """
    size = min(pixels.shape[1], _THUMBNAIL_SIDE)
    cell = pixels.shape[1] // size
    rows = pixels[:, : size * cell, : size * cell].reshape(len(pixels), size, cell, -1)
    gray: NDArray[np.float32] = rows.sum(2, np.float32).reshape(len(pixels), size * size, -1).sum(2)
    gray -= gray.mean(axis=1, keepdims=True)
    gray /= np.maximum(np.linalg.norm(gray, axis=1, keepdims=True), 1)
    return gray


def cluster_thumbnails(thumbnails: NDArray[np.float32]) -> NDArray[np.int64]:
    """Return, for each of `thumbnails` [N, D], the lowest index in its cluster.

    A cluster is connected by correlations above `MIN_CORRELATION`. With more than
    `MAX_EXHAUSTIVE_COUNT` thumbnails, a few such links may be missed.
    """
    if len(thumbnails) <= MAX_EXHAUSTIVE_COUNT or is_legacy():
        return cluster_exhaustively(thumbnails)
    return cluster_by_hashing(thumbnails)


def cluster_exhaustively(thumbnails: NDArray[np.float32]) -> NDArray[np.int64]:
    """Compute `cluster_thumbnails` exactly, in at worst quadratic time.

    Two kinds of pair need no comparison: those that differ too much along one direction, here top
    against bottom, and those that are in one cluster already, as most of a fixed camera's soon are.
    """
    count, dimension = thumbnails.shape
    direction = np.where(np.arange(dimension) < dimension // 2, 1, -1).astype("f")
    projections = thumbnails @ direction / dimension**0.5
    order, clusters = np.argsort(projections), np.arange(count)
    ends = np.searchsorted(projections[order], projections[order] + _MAX_DISTANCE, "right")
    for start in range(0, count, _BLOCK_ROWS):
        rows = order[start : start + _BLOCK_ROWS]
        candidates = order[start : ends[start + len(rows) - 1]]
        for columns in np.array_split(candidates, 1 + len(candidates) // _BLOCK_COLUMNS):
            cluster_ids, sizes = np.unique(clusters[rows], return_counts=True)
            largest = cluster_ids[sizes.argmax()]
            inside, outside = clusters[rows] == largest, columns[clusters[columns] != largest]
            for a, b in (rows[inside], outside), (rows[~inside], columns):
                if len(a):
                    is_similar = thumbnails[a] @ thumbnails[b].T > MIN_CORRELATION
                    i, j = np.divmod(np.flatnonzero(is_similar), len(b))
                    _merge_clusters(clusters, a[i], b[j])
    return clusters


def cluster_by_hashing(thumbnails: NDArray[np.float32]) -> NDArray[np.int64]:
    """Approximate `cluster_thumbnails` by locality-sensitive hashing (Charikar, 2002).

    Each round sorts the thumbnails by their sides of 64 random hyperplanes, cuts that order into
    buckets of one size, and compares all pairs in each bucket.
    """
    count, dimension = thumbnails.shape
    normals = generate_constants("hyperplanes", dimension, _HASH_BITS).astype(np.float32) - 0.5
    offsets = thumbnails.mean(0) @ normals
    chunks = (thumbnails[start : start + _CHUNK_SIZE] for start in range(0, count, _CHUNK_SIZE))
    codes = np.concatenate([np.packbits(chunk @ normals > offsets, axis=1) for chunk in chunks])
    clusters = np.arange(count)
    for keys in iterate_sort_keys(codes, _ROUND_COUNT):
        order = np.argsort(keys, stable=True)
        buckets = np.resize(order, (-(-count // _BUCKET_SIZE), _BUCKET_SIZE))  # wraps around
        buckets = buckets[np.ptp(clusters[buckets], axis=1) > 0]
        parts = np.array_split(buckets, 1 + buckets.size // _CHUNK_SIZE)
        pairs = [_find_new_links(thumbnails, clusters, part) for part in parts]
        _merge_clusters(clusters, *np.concatenate(pairs, axis=1))
    return clusters


def _find_new_links(
    thumbnails: NDArray[np.float32], clusters: NDArray[np.int64], buckets: NDArray[np.intp]
) -> NDArray[np.intp]:
    """Return [2, P]: the near-duplicate pairs in `buckets` [B, S] that are in two clusters."""
    members, labels = thumbnails[buckets], clusters[buckets].astype(np.int32)
    is_link = members @ members.swapaxes(1, 2) > MIN_CORRELATION
    is_link &= labels[:, :, None] < labels[:, None, :]
    bucket, i, j = np.unravel_index(np.flatnonzero(is_link), is_link.shape)
    return np.stack([buckets[bucket, i], buckets[bucket, j]])


def _merge_clusters(clusters: NDArray[np.int64], a: NDArray[np.intp], b: NDArray[np.intp]) -> None:
    """Merge the clusters of each pair. Every entry of `clusters` ends as its cluster's minimum."""
    while (is_unmerged := clusters[a] != clusters[b]).any():
        a, b = clusters[a[is_unmerged]], clusters[b[is_unmerged]]
        np.minimum.at(clusters, np.maximum(a, b), np.minimum(a, b))
        while (clusters[clusters] != clusters).any():
            clusters[:] = clusters[clusters]
