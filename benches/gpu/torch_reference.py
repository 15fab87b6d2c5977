"""Time one workload in PyTorch: the same network, channels-last, with its whole step in a graph.

Training uses bfloat16 autocast, which needs no loss scale, and a fused optimizer at a constant
learning rate. Each step samples a batch from uint8 images on the device, and takes random crops.
That is all of its augmentation: it has no warp, color change, blur or mosaic, which ours includes.
The detector's loss is ours, with its target assignment. Detection runs in float16 with folded
norms; the graph ends with the best candidates, and torchvision's NMS follows it.
DINOv2 runs in float16 throughout, with the constants that `nn.fold` folds.
`eigh` synchronizes, so a workload with exact covariance pooling runs without a graph.
"""

import os
import subprocess
import sys
from collections.abc import Callable

import numpy as np
import torch
import torchvision
from torch import Tensor

from benches import detectors
from benches.gpu import harness, torch_detection, torch_harness, torch_transformer, workloads
from benches.gpu.harness import Callback, GpuLock, report_row
from benches.gpu.torch_harness import CapturedGraph, get_device, to_device
from benches.torch_reference import convert_to_torch
from scratchnet import nn
from scratchnet.backends.detection import Priors
from scratchnet.detection.predictor import MAX_DETECTIONS_PER_VIEW
from scratchnet.models.detector import NMS_IOU_THRESHOLD
from scratchnet.models.dinov2 import Dinov2

MODES = "compiled", "uncompiled"
LOCK_TIMEOUT_SECONDS = 90
LEARNING_RATE = 1e-4
CLASS_OFFSET = 1e5  # pixels between the classes' boxes, so that one NMS call serves all


def create_module(network: nn.Module) -> torch.nn.Module:
    if any(isinstance(layer, Dinov2) for layer in network.modules()):
        return torch_transformer.convert_classifier(network).to(get_device())
    return convert_to_torch(network, tuned=True).to(get_device(), memory_format=torch.channels_last)


def compile_if[Function: Callable[..., object]](compiled: bool, function: Function) -> Function:
    return torch.compile(function, dynamic=False) if compiled else function


def sample_crops(pixels: Tensor, batch_size: int, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return images [N, 3, side, side] in 0..1, their indices in `pixels`, and their x and y."""
    indices = torch.randint(len(pixels), (batch_size,), device=pixels.device)
    corners = torch.randint(pixels.shape[1] - side + 1, (batch_size, 2), device=pixels.device)
    columns, rows = (corners[..., None] + torch.arange(side, device=pixels.device)).unbind(1)
    crops = pixels[indices[:, None, None], rows[:, :, None], columns[:, None]]
    return (crops / 255).permute(0, 3, 1, 2), indices, corners


def create_classifier_loss(
    workload: workloads.ClassifierTraining, module: torch.nn.Module
) -> Callable[[], Tensor]:
    """Return a function that samples a batch and computes its cross-entropy."""
    side, batch_size = workload.side, workload.recipe.batch_size
    padding = max(workload.augmentation.crop, (side - workload.image_side + 1) // 2)
    pixels, labels = map(to_device, workload.create_dataset())
    pixels = torch.nn.functional.pad(pixels, (0, 0, *[padding] * 4))
    labels, label_smoothing = labels.clamp(min=0), workload.label_smoothing

    def compute_loss() -> Tensor:
        images, indices, _ = sample_crops(pixels, batch_size, side)
        with torch.autocast(pixels.device.type, torch.bfloat16, cache_enabled=False):
            logits = module(images)
        return torch.nn.functional.cross_entropy(
            logits.float(), labels[indices], label_smoothing=label_smoothing
        )

    return compute_loss


def create_detector_loss(
    workload: workloads.DetectorTraining, module: torch.nn.Module
) -> Callable[[], Tensor]:
    """Return a function that samples a batch of crops and computes its YOLO loss."""
    side, objective = workload.config.crop_size, workload.config.objective
    if not (objective.graded and objective.overlap_weight and objective.ignore == 1):
        raise NotImplementedError(f"no PyTorch loss for {objective}")
    frames, batch_size = workload.frames, workload.recipe.batch_size
    padded = np.full((len(frames), max(len(f.boxes) for f in frames), 5), -1, np.float32)
    for rows, frame in zip(padded, frames, strict=True):
        rows[: len(frame.boxes)] = np.column_stack([frame.boxes.xyxy, frame.boxes.labels])
    pixels, annotations = to_device(workload.pixels), to_device(padded)
    priors = Priors.from_grids(
        [head.grid for head in workload.network.heads], side, side, to_device
    )

    def compute_loss() -> Tensor:
        images, indices, corners = sample_crops(pixels, batch_size, side)
        boxes, labels = annotations[indices].split(4, -1)
        boxes = (boxes - corners.repeat(1, 2)[:, None]).clamp(0, side)
        is_visible = (boxes[..., 2:] - boxes[..., :2]).amin(-1, keepdim=True) >= 2
        targets = torch.cat([boxes, torch.where(is_visible, labels, -1)], -1)
        with torch.autocast(pixels.device.type, torch.bfloat16, cache_enabled=False):
            raw = module(images)
        return torch_detection.compute_yolo_loss(raw, targets, priors, objective)

    return compute_loss


def create_training_step(workload: workloads.Training, compiled: bool) -> Callback:
    module, recipe = create_module(workload.network), workload.recipe
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    settings = {"lr": LEARNING_RATE, "weight_decay": recipe.weight_decay, "fused": True}
    if recipe.optimizer == "adamw":
        optimizer = torch.optim.AdamW(parameters, capturable=get_device() == "cuda", **settings)
    else:
        nesterov = recipe.optimizer == "nesterov"
        optimizer = torch.optim.SGD(parameters, momentum=0.9, nesterov=nesterov, **settings)
    is_detector = isinstance(workload, workloads.DetectorTraining)
    create_loss = create_detector_loss if is_detector else create_classifier_loss
    compute_loss = compile_if(compiled, create_loss(workload, module))

    def step() -> None:
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()

    return step


def create_detection_step(
    workload: workloads.Detection, compiled: bool
) -> Callable[[], np.ndarray]:
    module = create_module(workload.network).requires_grad_(False).half()
    image = to_device(workload.image).permute(0, 3, 1, 2)
    table = to_device(workload.network.priors(*image.shape[2:]).table)

    def find_candidates() -> tuple[Tensor, Tensor, Tensor]:
        rows = torch_detection.select_candidates(
            module(image.half())[0], table, MAX_DETECTIONS_PER_VIEW
        )
        return rows, rows[:, :4] + CLASS_OFFSET * rows[:, 5:], rows[:, 4].contiguous()

    graph = CapturedGraph(compile_if(compiled, find_candidates))

    def detect() -> np.ndarray:
        rows, boxes, scores = graph()
        detections = rows[torchvision.ops.nms(boxes, scores, NMS_IOU_THRESHOLD)].cpu().numpy()
        return detections[detections[:, 4] >= detectors.SCORE_THRESHOLD]

    return detect


def create_extraction_step(workload: workloads.FeatureExtraction, compiled: bool) -> Callback:
    module = torch_transformer.TorchDinov2(nn.fold(workload.network)).requires_grad_(False)
    module, images = module.half().to(get_device()), to_device(workload.images).permute(0, 3, 1, 2)
    graph = CapturedGraph(compile_if(compiled, lambda: module(images.half())))
    return lambda: graph().cpu()


def create_covariance_step(workload: workloads.CovariancePooling, compiled: bool) -> Callback:
    layer = compile_if(compiled, create_module(nn.CovariancePool()))
    features = to_device(workload.features).permute(0, 3, 1, 2).requires_grad_()
    grad_output = to_device(workload.grad_output)
    return lambda: torch.autograd.grad(layer(features), features, grad_output)


def create_step(workload: workloads.Workload, compiled: bool) -> Callback:
    """Return one PyTorch step of `workload`, captured as a CUDA graph where possible."""
    match workload:
        case workloads.Detection():
            return create_detection_step(workload, compiled)
        case workloads.FeatureExtraction():
            return create_extraction_step(workload, compiled)
        case workloads.CovariancePooling():
            return create_covariance_step(workload, compiled)
        case workloads.Generation():
            graphs = [CapturedGraph(create_training_step(c, compiled)) for c in workload.candidates]
            return lambda: [graph.replay_concurrently() for graph in graphs]
    pools = (m for m in workload.network.modules() if isinstance(m, nn.CovariancePool))
    step = create_training_step(workload, compiled)
    return step if any(pool.iterations is None for pool in pools) else CapturedGraph(step)


def compile_candidates(count: int) -> None:
    """Fill PyTorch's disk cache with a generation's networks, each in a process of its own."""
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--compile-candidate"]
    for process in [subprocess.Popen([*command, str(index)]) for index in range(count)]:
        process.wait()


def main() -> None:
    parser = harness.create_parser(__doc__)
    parser.add_argument("workload", choices=workloads.FACTORIES, metavar="WORKLOAD")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--compile-candidate", type=int, help="only compile this network")
    options = parser.parse_args()
    os.nice(5)  # compilation must not slow the host of a process that is being timed
    workload = workloads.create_workload(options.workload, options.emulated)
    lock = GpuLock(None if options.emulated else LOCK_TIMEOUT_SECONDS)
    torch_harness.initialize_torch(options.emulated)
    torch_harness.release_while_compiling(lock)
    if options.compile_candidate is not None:
        torch.backends.cudnn.benchmark = False  # its choices would not outlive this process
        create_training_step(workload.candidates[options.compile_candidate], compiled=True)()
        torch.cuda.synchronize()
        lock.release()
        return
    for mode in options.modes:
        with report_row(options.workload, f"PyTorch, {mode}:") as row:
            if mode == "uncompiled":
                lock.acquire()
            elif isinstance(workload, workloads.Generation):
                lock.release()
                compile_candidates(len(workload.candidates))
            step = create_step(workload, compiled=mode == "compiled")
            step()
            lock.acquire()
            row[f"{mode} ms"] = 1e3 * torch_harness.measure_seconds(step, options.emulated)
    lock.release()


if __name__ == "__main__":
    main()
