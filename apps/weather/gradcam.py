"""Grad-CAM (Selvaraju et al., 2017) heatmaps of an ensemble, and the `explain` command."""

import itertools
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from scratchnet import models, nn
from scratchnet.autograd import no_grad
from scratchnet.data.images import fit_longer_side, read_image
from scratchnet.modelfile import Model
from scratchnet.models.outliers import extract_features, score_descriptors, split_classifier
from scratchnet.tensor import Tensor
from scratchnet.training.scoring import MIN_FOLDED_IMAGES
from scratchnet.watcher import SILENT, Watcher

from ..common.drawing import get_display_name, load_font
from ..common.outputs import OutputMirror, WriteErrors, save_annotated_image
from ..common.prediction import (
    FailedInput,
    Inputs,
    Prediction,
    classify_inputs,
    get_class_ids,
    to_paths,
)
from .inference import MemberOutputs, combine_outputs, get_ensemble, note_missing_detectors

OUTPUT_SUFFIX = ".cam.png"  # after the image's own, so that a.jpg and a.png don't collide
BATCH_SIZE = 8
PANEL_SIZE, CAPTION_HEIGHT, MARGIN = 320, 44, 8  # pixels
MAX_COLUMN_COUNT = 3

type Panel = tuple[Image.Image, str, str]  # an image, and the two lines of its caption


@dataclass(frozen=True, eq=False)
class GradCamResult:
    """Predictions and heatmaps in 0..1, for N images of side S, M members and K classes."""

    probabilities: np.ndarray  # [N, K], of the ensemble
    is_unsure: np.ndarray  # [N]
    is_unfamiliar: np.ndarray  # [N]
    member_probabilities: np.ndarray  # [M, N, K]
    ensemble_heatmaps: np.ndarray  # [N, S, S]: the mean over the members that predict its class
    member_heatmaps: np.ndarray  # [M, N, S, S], each for the member's own predicted class


def compute_gradcam(
    ensemble: models.Ensemble, pixels: np.ndarray, folded: models.Ensemble | None = None
) -> GradCamResult:
    """Classify uint8 `pixels` [N, S, S, 3], and compute Grad-CAM for each member and the vote.

    `folded` is `nn.fold(ensemble)`, which can compute the feature maps but no gradients.
    """
    backend = ensemble.eval().backend
    images = Tensor(backend.zoom_images(backend.asarray(pixels), (1,)), backend=backend)
    extractors = (folded or ensemble).members
    cams = [_MemberGradCam(x, extractors[name], images) for name, x in ensemble.members.items()]
    member_probabilities = np.stack([cam.outputs.probabilities for cam in cams])
    outputs = combine_outputs(ensemble.vote, [cam.outputs for cam in cams])
    labels, member_labels = outputs.probabilities.argmax(1), member_probabilities.argmax(2)
    member_heatmaps = np.stack([*map(_MemberGradCam.compute_heatmaps, cams, member_labels)])

    is_included, heatmaps = member_labels == labels, member_heatmaps
    # Averaging probabilities can select a class that is every member's second choice.
    if (has_no_member := ~is_included.any(0)).any():
        is_included = is_included | has_no_member
        heatmaps = np.stack([cam.compute_heatmaps(labels) for cam in cams])
    ensemble_heatmaps = _normalize_heatmaps((heatmaps * is_included[..., None, None]).sum(0))
    return GradCamResult(*outputs, member_probabilities, ensemble_heatmaps, member_heatmaps)


class _MemberGradCam:
    """One member's forward pass on `images`, which keeps its last feature map for Grad-CAM.

    `extractor` computes that map. It is `member`, or its folded copy.
    """

    @no_grad()
    def __init__(self, member: nn.Module, extractor: nn.Module, images: Tensor) -> None:
        resize, backbone = split_classifier(member)
        self.head = nn.Sequential(backbone.pool, backbone.head)
        self.image_size, self.crop_fraction = images.shape[1], resize.share
        self.features, descriptors = extract_features(extractor, images)
        outlier_scores = score_descriptors(member, descriptors).numpy()[:, 0]
        self.outputs = MemberOutputs(self.head(self.features).softmax().numpy(), outlier_scores)

    def compute_heatmaps(self, labels: np.ndarray) -> np.ndarray:
        """Return [N, S, S]: each pixel's contribution to logit `labels` [N] minus the mean logit.

        Each position's features are weighted by their own gradient. Under average pooling that is
        the same everywhere, as Grad-CAM assumes. Under covariance pooling its mean is about zero.
        """
        features = Tensor(self.features.data, requires_grad=True, backend=self.features.backend)
        logits = self.head(features)
        class_count = logits.shape[1]
        logits.backward(contrast := np.eye(class_count, dtype=np.float32)[labels] - 1 / class_count)
        for parameter in self.head.parameters():
            parameter.grad = None
        assert features.grad is not None
        scores = (features.grad.numpy().astype(np.float32) * features.numpy()).sum(3)
        margins = (logits.numpy() * contrast).sum(1)
        # The head's bias belongs to no position, so its part of the margin is spread evenly.
        scores += (margins - scores.sum((1, 2)))[:, None, None] / scores[0].size
        crop_size = round(self.image_size * self.crop_fraction / 2) * 2
        heatmaps = [_resize_heatmap(s, (crop_size, crop_size)) for s in np.maximum(scores, 0)]
        padding = ((self.image_size - crop_size) // 2,) * 2
        return _normalize_heatmaps(np.pad(heatmaps, [(0, 0), padding, padding]))


def _resize_heatmap(heatmap: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return np.array(Image.fromarray(heatmap).resize(size, Image.Resampling.BILINEAR))


def _normalize_heatmaps(heatmaps: np.ndarray) -> np.ndarray:
    """Scale each of `heatmaps` [N, S, S] so that its maximum is 1."""
    maxima = np.maximum(heatmaps.max((1, 2), keepdims=True), np.finfo(np.float32).tiny)
    return np.asarray(heatmaps / maxima)


def draw_panels(
    image: Image.Image, result: GradCamResult, index: int, model: Model, class_names: Sequence[str]
) -> Iterator[Panel]:
    """Yield `image`, row `index` of `result`, with no heatmap, the vote's, and each member's."""

    def format_prediction(probabilities: np.ndarray) -> str:
        label = int(probabilities.argmax())
        return f"{probabilities[label]:.0%}  {class_names[label]}"

    yield (image := image.resize(fit_longer_side(image.size, PANEL_SIZE))), "image", ""
    title = "the vote" + ": unsure" * bool(result.is_unsure[index])
    title += ", unlike the training set" * bool(result.is_unfamiliar[index])
    rows = [(title, result.ensemble_heatmaps, result.probabilities)]
    if len(members := get_ensemble(model).members) > 1:
        rows += zip(members, result.member_heatmaps, result.member_probabilities, strict=True)
    for name, heatmaps, probabilities in rows:
        yield overlay_heatmap(image, heatmaps[index]), name, format_prediction(probabilities[index])


def overlay_heatmap(image: Image.Image, heatmap: np.ndarray) -> Image.Image:
    """Return `image` in grayscale, blended with `heatmap` (in 0..1) in the inferno color map."""
    from matplotlib import colormaps

    colors = colormaps["inferno"](_resize_heatmap(heatmap, image.size), bytes=True)[..., :3]
    return Image.blend(image.convert("L").convert("RGB"), Image.fromarray(colors), 0.55)


def arrange_panels(panels: Sequence[Panel]) -> Image.Image:
    """Return one image with `panels` in a grid, each above its caption."""
    width, height = PANEL_SIZE + MARGIN, panels[0][0].height + CAPTION_HEIGHT + MARGIN
    column_count = min(len(panels), MAX_COLUMN_COUNT)
    row_count = math.ceil(len(panels) / column_count)
    grid = Image.new("RGB", (MARGIN + column_count * width, MARGIN + row_count * height), "white")
    for index, (image, *lines) in enumerate(panels):
        left, top = MARGIN + index % column_count * width, MARGIN + index // column_count * height
        grid.paste(image, (left, top))
        text, corner = "\n".join(lines), (left, top + image.height + 4)
        ImageDraw.Draw(grid).text(corner, text, "black", load_font(14, text))
    return grid


@dataclass(frozen=True)
class Explanation(Prediction):
    """A prediction, with the file that shows its heatmaps."""

    members: dict[str, str]  # each member's predicted class name
    picture: str  # the path of the heatmap image
    unfamiliar: bool  # unlike the training set, and therefore unsure


def explain(
    inputs: Inputs, model: Model, out: Path | str, watcher: Watcher = SILENT
) -> Iterator[Explanation | FailedInput]:
    """Classify each image in `inputs`, write its Grad-CAM heatmaps under `out`, and yield both.

    The files' paths mirror the images', from the deepest directory that contains them all.
    """
    note_missing_detectors(model, watcher)
    paths, ensemble = to_paths(inputs), get_ensemble(model)
    mirror = OutputMirror(paths, out).check_outside_inputs()
    class_names = [image_class.name for image_class in model.classes]
    display_names = [*map(get_display_name, class_names, get_class_ids(model.classes))]
    batch_results = deque[GradCamResult](maxlen=1)  # of the batch that is being yielded

    batch_numbers, get_folded = itertools.count(1), cache(lambda: nn.fold(ensemble))

    def classify_batch(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        should_fold = next(batch_numbers) * BATCH_SIZE >= MIN_FOLDED_IMAGES
        folded = get_folded() if should_fold and len(pixels) == BATCH_SIZE else None
        batch_results.append(result := compute_gradcam(ensemble, pixels, folded))
        return result.probabilities, result.is_unsure

    predictions = classify_inputs(
        paths, model, lambda pixels: partial(classify_batch, pixels), BATCH_SIZE, watcher
    )
    for position, prediction in enumerate(predictions):
        if isinstance(prediction, FailedInput):
            yield prediction
            continue
        source, result, index = Path(prediction.path), batch_results[0], position % BATCH_SIZE
        output_path = Path(f"{mirror.get_output_path(source)}{OUTPUT_SUFFIX}")
        image, errors = read_image(source), WriteErrors()
        with errors.collect():
            grid = arrange_panels([*draw_panels(image, result, index, model, display_names)])
            save_annotated_image(grid, image, output_path)
        if errors:
            yield FailedInput(prediction.path, str(errors))
            continue
        labels = result.member_probabilities[:, index].argmax(1)
        yield Explanation(
            **vars(prediction),
            members=dict(zip(ensemble.members, (class_names[i] for i in labels), strict=True)),
            picture=str(output_path),
            unfamiliar=bool(result.is_unfamiliar[index]),
        )
