"""Loading the train, validation and test splits of a classification data set, without leakage."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress

import numpy as np

from scratchnet.data import grouping, is_legacy
from scratchnet.data.classes import ImageClass, abridge_names
from scratchnet.data.dataset import Catalog, CatalogEntry, ImageSet, ProgressCallback, decode_images
from scratchnet.data.fingerprints import (
    EMPTY_RECORD,
    Sketches,
    SplitRecord,
    compute_fingerprint,
    fingerprint_images,
    merge_fingerprints,
    sketch_images,
)
from scratchnet.data.images import find_decoding_faults
from scratchnet.data.sampling import (
    NO_PREVIOUS_SPLIT,
    USED_FOR_VALIDATION,
    Fingerprints,
    Mask,
    PreviousSplit,
    Splitter,
    check_split_options,
    describe_exclusions,
    sample_groups,
)
from scratchnet.errors import InputError

_REPEAT = "repeat a training image, or its track's number in a name such as 00023_00007.png"
_SHARE_GROUP = "repeat a training image, or share its track, its camera or its appearance"


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The training and validation images, whose labels index `classes`.

    `digest` identifies the pixels, labels, split and tracks. `seen` has the sorted fingerprints of
    the training images and tracks. A model stores it and `held`, for `load_held_out`.
    """

    classes: tuple[ImageClass, ...]
    train: ImageSet
    validation: ImageSet
    notes: tuple[str, ...]
    digest: str
    seen: Fingerprints
    held: SplitRecord = EMPTY_RECORD


@dataclass(frozen=True, eq=False)
class HeldOutImages:
    """Images to score, labeled as in the catalog. `split` is `test`, `validation` or `unseen`."""

    images: ImageSet
    split: str
    notes: tuple[str, ...]


def load_training_data(
    catalog: Catalog,
    side: int,
    *,
    validation: float = 0.1,
    seed: int = 0,
    group_by: str = "auto",
    progress: ProgressCallback | None = None,
    test: float = 0,
    on_disk: bool = False,
    previous: PreviousSplit = NO_PREVIOUS_SPLIT,
) -> TrainingData:
    """Decode the images of `catalog` at side × side, and split them into train and validation.

    Args:
        catalog: The data set. Its own validation split is used, unless most of that leaks.
        side: The side of the decoded images, in pixels.
        validation: Otherwise, the fraction of each class to hold out. At 0, there is none.
        seed: Seeds the choice of held-out groups.
        group_by: What stays on one side of the split, as in `compute_group_keys`.
        progress: Called after each image is decoded.
        test: The fraction that a data set without splits reserves for `load_held_out`.
        on_disk: Whether to keep the pixels in a temporary file.
        previous: The `seen` and `held` of a model whose split this one must respect.
    """
    check_split_options(validation, group_by)
    entries = [entry for entry in catalog.entries if entry.split != "test"]
    _check_classes(catalog, catalog.get_split("train") if validation else entries)
    # The test images are decoded only so that their faults are found before a long training run.
    images = decode_images(catalog, entries + catalog.get_split("test"), side, progress, on_disk)
    images = images.subset(slice(len(entries)))
    splitter = _ImageSplitter(catalog, entries, images, previous, group_by)
    notes = [*catalog.notes, *_describe_label_conflicts(images, splitter.fingerprints)]

    is_test = splitter.previous_masks[2]
    if test and catalog.get_split("train") == [*catalog.entries]:
        is_test, test_notes = splitter.sample_split("test", test, seed)
        validation, notes = validation / (1 - test), notes + test_notes
    splitter.reserve_test(is_test)
    result = splitter.split_samples(validation, seed)
    train, held_out = map(splitter.images.subset, (result.train, result.validation))
    seen, record = result.seen, result.held
    digest = splitter.compute_digest(result.train, result.leaked, seen)
    all_notes = *notes, *result.notes
    return TrainingData(catalog.classes, train, held_out, all_notes, digest, seen, record)


def load_held_out(
    catalog: Catalog,
    side: int,
    seen: Fingerprints,
    progress: ProgressCallback | None = None,
    *,
    held: SplitRecord = EMPTY_RECORD,
    on_disk: bool = False,
) -> HeldOutImages:
    """Load the test split, else the validation split, else all, less a model's training images.

    `seen` and `held` are the model's, and `side` must be its own, as fingerprints depend on it.
    `held` finds resized and recompressed copies and, in a data set without splits, the split that
    training made. The other arguments are those of `load_training_data`.
    """
    entries = catalog.get_split("test") or catalog.get_split("validation") or [*catalog.entries]
    split = "unseen" if entries[0].split == "train" else entries[0].split
    images = decode_images(catalog, entries, side, progress, on_disk)
    splitter = _ImageSplitter(catalog, entries, images, (seen, held))
    trained, validated, tested = splitter.previous_masks
    is_known = splitter.match_pixels(merge_fingerprints([seen, held.validation, held.test]))
    if split != "unseen" and len(held.validation) and is_known.all() and trained.any():
        # Training did not use this split, so only the model's record tells what is held out.
        unsplit = {entry.path: replace(entry, split="train") for entry in catalog.entries}
        catalog = replace(catalog, entries=tuple(unsplit.values()))
        result = load_held_out(catalog, side, seen, progress, held=held, on_disk=on_disk)
        note = f"The model was trained on the data's {split} images, so its own split is scored"
        return replace(result, notes=(*result.notes, note))
    reason = _SHARE_GROUP if split == "unseen" and len(held.validation) else _REPEAT
    if split == "unseen" and tested.any():
        split = "test"
    elif split == "unseen" and validated.any() and (trained | validated).all():
        split = "validation"
    exclusions = {reason: trained, USED_FOR_VALIDATION: validated & (split == "test")}
    return _exclude_images(catalog, images, exclusions, split)


def load_validation(
    catalog: Catalog,
    side: int,
    seen: Fingerprints,
    held: SplitRecord,
    progress: ProgressCallback | None = None,
) -> HeldOutImages:
    """Load images for model selection, on disk: neither test images nor those that are `seen`."""
    if not (entries := catalog.get_split("validation") or catalog.get_split("train")):
        raise InputError(f"{catalog.root}: it has only test images; add a validation directory")
    images = decode_images(catalog, entries, side, progress, on_disk=True)
    trained, _, tested = _ImageSplitter(catalog, entries, images, (seen, held)).previous_masks
    exclusions = {_SHARE_GROUP: trained, "are reserved for testing": tested}
    return _exclude_images(catalog, images, exclusions, "validation")


class _ImageSplitter(Splitter):
    """The policies of classification. An image is known by its pixels, its sketch and its track."""

    sample_noun, leak_reason = "images", _REPEAT

    def __init__(
        self,
        catalog: Catalog,
        entries: list[CatalogEntry],
        images: ImageSet,
        previous: PreviousSplit,
        group_by: str = "auto",
    ) -> None:
        super().__init__(fingerprint_images(images), group_by, previous)
        self.catalog, self.entries, self.images = catalog, entries, images

    @cached_property
    def sketches(self) -> Sketches:
        """The sketches of the N images."""
        return sketch_images(self.images, [entry.key for entry in self.entries])

    @cached_property
    def previous_masks(self) -> Mask:
        """[3, N]: the images that the previous model was trained, validated and tested on.

        An image is in the first that it or its original matches. Where that model made its own
        split, a new image follows its group, so a training camera's new frame is not held out.
        """
        seen, record = self.previous_fingerprints, self.previous_record
        masks = np.stack([*map(self.match_pixels, (seen, record.validation, record.test))])
        masks[0] |= self._find_repeats(np.ones_like(masks[0]), seen)
        if any(map(len, record.sketch_records)):
            masks |= [self.sketches.match_record(sketches) for sketches in record.sketch_records]
        masks &= masks.cumsum(0) == 1
        is_new = ~masks.any(0)
        if masks[1:].any() and is_new.any() and all(e.split == "train" for e in self.entries):
            for group in grouping.find_groups(self._compute_group_keys(), len(is_new))[0]:
                if (has_match := masks[:, group].any(1)).any():
                    masks[has_match.argmax(), group] |= is_new[group]
        return masks

    def reserve_test(self, is_test: Mask) -> None:
        """Drop the images in `is_test` [N], and record them as the test split."""
        if is_test.any():
            sketches = self.sketches.select(is_test).build_record()
            record = SplitRecord(test=self.fingerprints[is_test], test_sketches=sketches)
            self.previous_masks = self.previous_masks[:, ~is_test]
            self.previous_record = SplitRecord.merge([record, self.previous_record])
            self.entries = [*compress(self.entries, ~is_test)]
            self.images = self.images.subset(~is_test)
            self.sketches = self.sketches.select(~is_test)
            self.fingerprints = self.fingerprints[~is_test]

    def select_validation(self, fraction: float, seed: int) -> tuple[Mask, list[str]]:
        """Use the predefined and previous validation images unless most leak, else sample some."""
        is_predefined = np.array([entry.split == "validation" for entry in self.entries], bool)
        mask, notes = (self.previous_masks[1] | is_predefined) & (fraction > 0), []
        if mask.any() and self.find_leaks(mask, *self.record_training(~mask))[mask].mean() > 0.5:
            notes.append(f"Most of the data's validation images {_REPEAT}, so it is split again")
            mask[:] = False
        if mask.any():
            owner = "data's own" if self.catalog.get_split("validation") else "previous model's"
            notes.append(f"Validation: the {owner} {mask.sum():,} images")
        elif fraction:
            mask, sampling_notes = self.sample_split("validation", fraction, seed)
            notes += sampling_notes
        train_keys = {entry.key for entry in compress(self.entries, ~mask)}
        if missing := [c.key for c in self.catalog.classes if c.key not in train_keys]:
            raise InputError(
                f"{self.catalog.root}: the model held out every image of {abridge_names(missing)}, "
                "so none is left to train on; give data that has training images too"
            )
        return mask, notes

    def sample_split(self, split: str, fraction: float, seed: int) -> tuple[Mask, list[str]]:
        """Return a mask [N] of about `fraction` of each class, and notes that name `split`."""
        keys, labels, notes = self._compute_group_keys(), self.images.labels, []
        rows = labels[:, None].tolist()
        selection = sample_groups(keys, rows, fraction, np.random.default_rng(seed))
        groups_duplicates = grouping.NEAR_DUPLICATES in selection.criteria
        if not selection.mask.any() and groups_duplicates and is_legacy():
            del keys[grouping.NEAR_DUPLICATES]
            selection = sample_groups(keys, rows, fraction, np.random.default_rng(seed))
            notes.append(f"Each class's images are near-duplicates, so {split} repeats training")
        mask, used = selection
        if not mask.any():
            remedy = f", or choose a --group-by that doesn't keep {' and '.join(used)} together"
            fault = f"{self.catalog.root}: no class has images to spare for {split}; add images"
            raise InputError(fault + remedy if used else fault)
        if missing := [self.catalog.classes[c].key for c in np.setdiff1d(labels, labels[mask])]:
            verb, names = "tested" if split == "test" else "validated", abridge_names(missing)
            notes.insert(0, f"Classes with no group to spare, and so not {verb}: {names}")
        summary = f"{split.title()}: {mask.sum():,} of {len(mask):,} images, sampled by class"
        return mask, [f"{summary}, {selection.describe_grouping()}", *notes]

    def record_samples(self, mask: Mask) -> tuple[Fingerprints, Fingerprints]:
        """Return the fingerprints of the pixels and tracks in `mask` [N], and the sketches."""
        fingerprints = np.union1d(self.fingerprints[mask], self._fingerprint_names(mask))
        return fingerprints, self.sketches.select(mask).build_record()

    def find_leaks(self, held_out: Mask, seen: Fingerprints, sketches: Fingerprints) -> Mask:
        """Return a mask [N] of the `held_out` images that match by pixels, track or sketch."""
        leaked = self._find_repeats(held_out, seen)
        if not is_legacy():
            leaked[held_out] |= self.sketches.select(held_out).match_record(sketches)
            leaked |= held_out & self.match_pixels(self.previous_fingerprints)
        return leaked

    def match_pixels(self, fingerprints: Fingerprints) -> Mask:
        """Return a mask [N] of the images whose current or legacy fingerprint is listed."""
        pairs = zip(self.images.paths, self.fingerprints.tolist(), strict=True)
        legacy = np.array([self.images.legacy_fingerprints.get(*pair) for pair in pairs], np.uint64)
        return np.isin(self.fingerprints, fingerprints) | np.isin(legacy, fingerprints)

    def compute_digest(self, train: Mask, leaked: Mask, seen: Fingerprints) -> str:
        """Return a hash of the classes, pixels, labels and split. Stored runs resume only on it."""
        digest = hashlib.sha256(repr([c.key for c in self.catalog.classes]).encode())
        columns = [self.fingerprints, self.images.labels, ~train]
        digest.update(np.stack(columns, dtype="<u8", casting="unsafe").tobytes())
        inexact_copies = leaked & ~self._find_repeats(leaked, seen)
        digest.update(np.flatnonzero(inexact_copies).astype("<u8").tobytes())
        # The model will store the tracks too, so a run must not resume without them.
        names = self._fingerprint_names(train).astype("<u8")
        return digest.hexdigest() + (hashlib.sha256(names).hexdigest()[:16] if len(names) else "")

    def _fingerprint_names(self, mask: Mask) -> Fingerprints:
        """Return sorted fingerprints of the tracks in `mask`, which survive resizing.

        They are of single frames if the grouping divides tracks, whose other frames may be scored.
        """
        has_whole_tracks = grouping.TRACKS in grouping.get_criteria(self.group_by)
        ids = {e.track_id if has_whole_tracks else e.frame_id for e in compress(self.entries, mask)}
        return np.unique(np.array([*map(_fingerprint_id, filter(None, ids))], np.uint64))

    def _find_repeats(self, mask: Mask, seen: Fingerprints) -> Mask:
        """Return a mask [N] of the images in `mask` whose pixels, track or frame are in `seen`."""
        repeats, known = mask & np.isin(self.fingerprints, seen), set(seen.tolist())
        for index in np.flatnonzero(mask).tolist() if known else ():
            ids = filter(None, (self.entries[index].track_id, self.entries[index].frame_id))
            repeats[index] |= not known.isdisjoint(map(_fingerprint_id, ids))
        return repeats

    def _compute_group_keys(self) -> grouping.GroupKeys:
        """Return the keys of the grouping. Identical images are together in every grouping."""
        pixels, labels = self.images.pixels, self.images.labels
        key_functions: grouping.KeyFunctions = {
            grouping.TRACKS: lambda: [entry.track_id for entry in self.entries],
            grouping.CAMERAS: lambda: _get_cameras(self.entries),
            grouping.NEAR_DUPLICATES: lambda: grouping.cluster_images(pixels, labels),
        }
        keys = grouping.compute_group_keys(self.group_by, self.images.paths, key_functions)
        return {"identical images": self.fingerprints.tolist(), **keys}


def _fingerprint_id(track_or_frame_id: tuple[str | int, ...]) -> int:
    """Return the fingerprint of a `CatalogEntry.track_id` or `frame_id`."""
    text = "/".join(map(str, track_or_frame_id))
    return compute_fingerprint(text.encode(errors="surrogateescape"))


def _get_cameras(entries: Sequence[CatalogEntry]) -> list[str | None]:
    """Return each entry's camera. A subdirectory that only holds whole classes is not one."""
    by_class = defaultdict(set)
    for entry in entries:
        by_class[entry.key].add(entry.camera)
    cameras = set().union(*(names for names in by_class.values() if len(names) > 1)) - {""}
    return [entry.camera if entry.camera in cameras else None for entry in entries]


def _exclude_images(
    catalog: Catalog, images: ImageSet, exclusions: dict[str, Mask], split: str
) -> HeldOutImages:
    """Drop the images in `exclusions`, a mask [N] for each reason. Raise if none is left."""
    if (is_excluded := np.any([*exclusions.values()], 0)).all():
        reasons = ", or ".join(reason for reason, mask in exclusions.items() if mask.any())
        raise InputError(
            f"{catalog.root}: all {len(images):,} images that could be scored {reasons}; add a "
            f"{'test' if split == 'unseen' else split} directory of images that the model has not "
            "seen"
        )
    notes = *catalog.notes, *describe_exclusions("Images", exclusions)
    return HeldOutImages(images.subset(~is_excluded), split, notes)


def _check_classes(catalog: Catalog, train_entries: Sequence[CatalogEntry]) -> None:
    """Raise InputError unless there are two or more classes, and all are in `train_entries`."""
    if not (train_keys := {entry.key for entry in train_entries}):
        cause = "no training images; put their class directories in one named train"
        raise InputError(f"{catalog.root}: {cause}", *catalog.notes)  # The notes may explain it.
    faults = [
        f"{catalog.root / entry.path}: class `{key}` has no training images; "
        "add some, correct its name or remove it"
        for key, entry in {entry.key: entry for entry in reversed(catalog.entries)}.items()
        if key not in train_keys
    ]
    if len(catalog.classes) < 2:
        faults.append(
            f"{catalog.root}: `{catalog.classes[0].key}` is the only class; "
            "give a directory with a subdirectory for each of two or more classes"
        )
        faults += catalog.notes  # A skipped table is the likely cause.
    elif faults:
        faults += find_decoding_faults(catalog.root / entry.path for entry in catalog.entries)
    if faults:
        raise InputError(*faults)


def _describe_label_conflicts(images: ImageSet, fingerprints: Fingerprints) -> list[str]:
    """Return a note on the identical images that have different labels, if there are any."""
    _, first_indices, inverse = np.unique(fingerprints, return_index=True, return_inverse=True)
    originals = first_indices[inverse]
    conflicts = np.flatnonzero(images.labels != images.labels[originals])
    pairs = [f"{images.paths[originals[i]]} = {images.paths[i]}" for i in conflicts]
    return [f"Identical images with different labels: {abridge_names(pairs, 3)}"] if pairs else []
