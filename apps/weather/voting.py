"""The `weather vote` command: a new ensemble from the members of trained models."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from scratchnet.backends import Backend, get_backend
from scratchnet.data.classes import abridge_names, match_classes
from scratchnet.data.dataset import Catalog, ImageSet, read_catalog
from scratchnet.data.fingerprints import (
    SplitRecord,
    fingerprint_images,
    merge_fingerprints,
    sketch_images,
)
from scratchnet.data.splits import load_validation
from scratchnet.errors import InputError
from scratchnet.modelfile import Model, hash_network
from scratchnet.models.ensemble import Rule
from scratchnet.training.runs import open_run
from scratchnet.watcher import SILENT, Watcher

from ..common.evaluation import remap_labels
from ..common.training import LoadedData, create_loading_callback, load_run_data
from .config import DEFAULT
from .evaluation import note_missing_classes
from .finetuning import TrainedMember
from .inference import get_ensemble, has_detectors, load_model
from .outliers import add_outlier_detector, calibrate_member, load_training_sample
from .selection import check_rule
from .training import EnsembleResult, SelectionData, finalize_ensemble


def vote(
    models: Sequence[Path | str],
    data: Path | str,
    out: Path | str,
    *,
    rule: Rule | None = None,
    backend: Backend | None = None,
    watcher: Watcher = SILENT,
) -> EnsembleResult:
    """Select an ensemble among the members of `models`, and save it in the run directory `out`.

    Args:
        models: Model files or run directories, all with the same classes.
        data: A data set. Only validation images that no model was trained on are used to select.
        out: The run directory.
        rule: The voting rule; by default it is selected too.
        backend: The device. The default is the CPU.
        watcher: Receives the progress.
    """
    check_rule(rule)
    backend = backend or get_backend()
    loaded_models = [load_model(path, backend) for path in models]
    merged = _merge_split_records(models, loaded_models)

    def load_data() -> LoadedData[tuple[Catalog, ImageSet]]:
        catalog = note_missing_classes(read_catalog(Path(data)), merged.classes)
        match_classes(catalog.classes, merged.classes)
        progress = create_loading_callback(watcher)
        held_out = load_validation(catalog, merged.side, merged.seen, merged.held, progress)
        images = remap_labels(held_out.images, catalog.classes, merged.classes)
        digest = hashlib.sha256(fingerprint_images(images).tobytes() + images.labels.tobytes())
        summary = f"Validation: {len(images):,} images that no member was trained on"
        return LoadedData((catalog, images), digest.hexdigest(), [*held_out.notes, summary])

    (catalog, images), digest, notes = load_run_data(load_data, Path(out), watcher)
    sketches = sketch_images(images, [merged.classes[label].key for label in images.labels])
    record = SplitRecord(fingerprint_images(images), validation_sketches=sketches.build_record())
    merged = replace(merged, held=SplitRecord.merge([merged.held, record]))

    hashes = sorted(hash_network(get_ensemble(model)) for model in loaded_models)
    options = {"models": hashes, "rule": rule}
    with open_run(Path(out), "weather vote", options, digest, lambda: None) as run:
        train = images
        if not all(map(has_detectors, loaded_models)):
            # Without the training images, the detectors are fitted to the validation images.
            train = max(load_training_sample(catalog, merged, watcher), images, key=len)
        members = _collect_distinct_members(loaded_models, train, images, watcher)
        selection = SelectionData(catalog, merged, images, notes, rule, DEFAULT.z_threshold)
        return finalize_ensemble(run, selection, members, backend, watcher)


def _collect_distinct_members(
    models: Sequence[Model], train: ImageSet, validation: ImageSet, watcher: Watcher
) -> dict[str, TrainedMember]:
    """Return each distinct member of `models`, with its outputs on `validation`.

    Different networks of one name get numbered names. Missing detectors are fitted to `train`.
    """
    members: dict[str, TrainedMember] = {}
    seen_hashes = set()
    for model in models:
        for name, network in get_ensemble(model).members.items():
            if (network_hash := hash_network(network)) in seen_hashes:
                watcher.note(f"{name} is given twice, and gets one vote")
                continue
            names = itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2)))
            network = add_outlier_detector(network, train)
            outputs = calibrate_member(network, validation.pixels)
            member = TrainedMember(network, outputs, model.details["starts"][name])
            members[next(candidate for candidate in names if candidate not in members)] = member
            seen_hashes.add(network_hash)
    return members


def _merge_split_records(paths: Sequence[Path | str], models: Sequence[Model]) -> Model:
    """Return the first of `models`, with the merged training and held-out records of them all."""
    if not models:
        raise InputError("Give the models that are to vote.")
    expected_keys = [image_class.key for image_class in models[0].classes]
    for path, model in zip(paths, models, strict=True):
        if (keys := [image_class.key for image_class in model.classes]) != expected_keys:
            raise InputError(
                f"{path}: its classes ({abridge_names(keys)}) are not those of {paths[0]} "
                f"({abridge_names(expected_keys)}); give models with the same classes"
            )
    seen = merge_fingerprints(model.seen for model in models)
    held = SplitRecord.merge([model.held for model in models])
    return replace(models[0], seen=seen, held=held)
