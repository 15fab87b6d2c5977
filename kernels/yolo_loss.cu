// A detector's target assignment, its loss and the loss's gradient. A thread has one prediction, so
// nothing is scattered. scratchnet/backends/portable/detection.py is the reference.
#include "detection.cuh"
#include "reduce.cuh"

constexpr int UNMATCHED = -1;     // as a matched index
constexpr int IGNORED = -1;       // as an objectness target
constexpr int TARGET_FIELDS = 5;  // four corners, then a label that is negative in padding

// The fields of Objective in scratchnet/backends/detection.py.
struct Objective {
  int anchors;
  int cells;
  float ignore;
  bool graded;
  float overlap_weight;
};

// The IoU of two shapes with the same center.
__device__ __forceinline__ float compute_shape_iou(const Box& target, const float* anchor) {
  const float intersection = fminf(target.side(0), anchor[0]) * fminf(target.side(1), anchor[1]);
  return intersection / (target.area() + anchor[0] * anchor[1] - intersection);
}

// How well the prediction at `prior` suits `target`, or 0 if it may not be matched to it.
__device__ __forceinline__ float compute_match_quality(const Box& target, const Prior& prior,
                                                       const float* anchors, int anchor_count,
                                                       const Objective& objective) {
  const float max_offset = (objective.cells + 1) * 0.5f * prior.stride;  // a test with no division
  if (fabsf(target.center(0) - prior.center[0]) > max_offset ||
      fabsf(target.center(1) - prior.center[1]) > max_offset)
    return 0;
  float penalty = 1;
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    const float position = target.center(axis) / prior.stride;
    const float cell = floorf(prior.center[axis] / prior.stride);
    const float cell_offset = cell - floorf(position - (objective.cells - 1) / 2.f);
    if (cell_offset < 0 || cell_offset >= objective.cells) return 0;
    penalty += (cell + 0.5f - position) * (cell + 0.5f - position);
  }
  const int anchor = prior.anchor_index;
  const float iou = compute_shape_iou(target, anchors + 2 * anchor);
  int rank = 0;
  for (int other = 0; other < anchor_count; ++other) {
    const float other_iou = compute_shape_iou(target, anchors + 2 * other);
    rank += other != anchor && (other_iou > iou || (other_iou == iou && other < anchor));
  }
  return rank < objective.anchors ? iou / penalty : 0;
}

// For each prediction, the index of its target in `targets` [N, target_count, 5] and its objectness
// target. The grid is (predictions, N). Padding rows cost nothing in the inner loop.
template <typename T>
__global__ void assign_targets(const T* raw, const float* targets, const float* priors,
                               const float* anchors, int* matched_indices,
                               float* objectness_targets, Objective objective, int prediction_count,
                               int class_count, int target_count, int anchor_count) {
  __shared__ Box target_boxes[THREADS];
  __shared__ unsigned valid_masks[THREADS / 32];
  const int prediction = min(get_thread_index(), prediction_count - 1);  // all reach the barriers
  const int index = blockIdx.y * prediction_count + prediction;
  const Prior prior = load_prior(priors, prediction);
  const Box box = decode_box(raw + index * (FIRST_CLASS + class_count), prior);

  int matched_index = UNMATCHED;
  float best_quality = 0, objectness_target = 0;
  for (int start = 0; start < target_count; start += THREADS) {
    const int loaded = min(start + int(threadIdx.x), target_count - 1);
    const float* row = targets + (blockIdx.y * target_count + loaded) * TARGET_FIELDS;
    target_boxes[threadIdx.x] = load_box(row);
    const unsigned valid_mask = __ballot_sync(~0u, loaded == start + threadIdx.x && row[4] >= 0);
    if (threadIdx.x % 32 == 0) valid_masks[threadIdx.x / 32] = valid_mask;
    __syncthreads();
    for (int group = 0; group < THREADS / 32; ++group) {
      for (unsigned mask = valid_masks[group]; mask; mask &= mask - 1) {
        const int slot = 32 * group + __ffs(mask) - 1;
        const Box target = target_boxes[slot];
        const float quality =
            compute_match_quality(target, prior, anchors, anchor_count, objective);
        if (quality > best_quality) {
          best_quality = quality;
          matched_index = start + slot;
          objectness_target = objective.graded ? compute_iou(box, target) : 1;
        } else if (matched_index == UNMATCHED && objective.ignore < 1 &&
                   compute_iou(box, target) > objective.ignore) {
          objectness_target = IGNORED;
        }
      }
    }
    __syncthreads();
  }
  if (get_thread_index() >= prediction_count) return;
  matched_indices[index] = matched_index;
  objectness_targets[index] = objectness_target;
}

// Each of the next three functions returns a loss, and writes its gradient to `grad`.

__device__ __forceinline__ float compute_bce(float logit, float target, float* grad) {
  *grad = sigmoid(logit) - target;
  return fmaxf(logit, 0.f) + log1pf(expf(-fabsf(logit))) - logit * target;
}

template <typename T>
__device__ __forceinline__ float compute_coordinate_loss(const T* raw, const Box& target,
                                                         const Prior& prior, float* grad) {
  float loss = 0;
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    const float offset = (target.center(axis) - prior.center[axis]) / prior.center_range + 0.5f;
    const float error = raw[2 + axis] - logf(target.side(axis) / prior.size[axis]);
    loss += compute_bce(raw[axis], offset, grad + axis) + error * error / 2;
    grad[2 + axis] = error;
  }
  return loss;
}

// 1 - GIoU = 2 - intersection / union - union / hull.
template <typename T>
__device__ __forceinline__ float compute_giou_loss(const T* raw, const Box& target,
                                                   const Prior& prior, float* grad) {
  const Box box = decode_box(raw, prior);
  float inner[2], outer[2];
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    inner[axis] = compute_intersection_side(box, target, axis);
    outer[axis] = fmaxf(box.high[axis], target.high[axis]) - fminf(box.low[axis], target.low[axis]);
  }
  const float intersection = inner[0] * inner[1], hull = outer[0] * outer[1];
  const float union_area = box.area() + target.area() - intersection;
  const float grad_union = intersection / (union_area * union_area) - 1 / hull;
#pragma unroll
  for (int axis = 0; axis < 2; ++axis) {
    // Moving an edge outward grows the box, and either the intersection or else the hull.
    const float area_grad = grad_union * box.side(1 - axis);
    const float inner_grad = inner[axis] > 0 ? (-1 / union_area - grad_union) * inner[1 - axis] : 0;
    const float hull_grad = union_area / (hull * hull) * outer[1 - axis];
    const float high_grad =
        area_grad + (box.high[axis] < target.high[axis] ? inner_grad : hull_grad);
    const float low_grad = area_grad + (box.low[axis] > target.low[axis] ? inner_grad : hull_grad);
    const float offset = sigmoid(raw[axis]);
    grad[axis] = (high_grad - low_grad) * offset * (1 - offset) * prior.center_range;
    grad[2 + axis] = raw[2 + axis] < MAX_LOG_SIZE ? (high_grad + low_grad) * box.side(axis) / 2 : 0;
  }
  return 2 - intersection / union_area - union_area / hull;
}

struct LossInputs {
  const float* targets;
  const int* matched_indices;
  const float* objectness_targets;
  const float* priors;
  Objective objective;
  FastDivmod prediction_count;
  int class_count;
  int target_count;
  float image_area;
  float divisor;  // of the summed loss
};

// Returns the loss of prediction `index`, and calls store_grad(field, gradient) for each of its
// trained fields. What the caller ignores of the two is not compiled.
template <typename T, typename StoreGrad>
__device__ __forceinline__ float compute_prediction_loss(const T* raw, const LossInputs& inputs,
                                                         int index, StoreGrad store_grad) {
  raw += index * (FIRST_CLASS + inputs.class_count);
  const float objectness = raw[OBJECTNESS], objectness_target = inputs.objectness_targets[index];
  const int matched_index = inputs.matched_indices[index];
  float loss = 0, grad;
  if (objectness_target != IGNORED) {
    loss = compute_bce(objectness, objectness_target, &grad);
    store_grad(OBJECTNESS, grad);
  }
  if (matched_index == UNMATCHED) return loss;

  const auto [image, prediction] = divmod(index, inputs.prediction_count);
  const Prior prior = load_prior(inputs.priors, prediction);
  const float* row = inputs.targets + (image * inputs.target_count + matched_index) * TARGET_FIELDS;
  const Box target = load_box(row);
  const float label = row[4], giou_weight = inputs.objective.overlap_weight;
  for (int k = 0; k < inputs.class_count; ++k) {
    loss += compute_bce(raw[FIRST_CLASS + k], label == k, &grad);
    store_grad(FIRST_CLASS + k, grad);
  }
  float box_grad[4];
  const float weight = giou_weight != 0 ? giou_weight : 2 - target.area() / inputs.image_area;
  loss += weight * (giou_weight != 0 ? compute_giou_loss(raw, target, prior, box_grad)
                                     : compute_coordinate_loss(raw, target, prior, box_grad));
#pragma unroll
  for (int field = 0; field < 4; ++field) store_grad(field, weight * box_grad[field]);
  return loss;
}

// *loss = the sum over `count` predictions, over inputs.divisor. `partial_sums` has a value for
// each block, and `finished_count` is 0 at first.
template <typename T>
__global__ void yolo_loss_forward(const T* raw, LossInputs inputs, float* partial_sums,
                                  int* finished_count, float* loss, int count) {
  const int index = get_thread_index();
  float sum = index < count ? compute_prediction_loss(raw, inputs, index, [](int, float) {}) : 0;
  sum = block_sum(sum);
  if (threadIdx.x == 0) partial_sums[blockIdx.x] = sum;
  if (!is_last_block(finished_count, gridDim.x)) return;
  sum = 0;
#pragma unroll 4
  for (int block = threadIdx.x; block < gridDim.x; block += THREADS) sum += partial_sums[block];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *loss = sum / inputs.divisor;
}

// grad_raw = *grad_loss times the gradient of that loss. `grad_raw` is aligned to 16 bytes.
template <typename T>
__global__ void yolo_loss_backward(const T* raw, LossInputs inputs, const float* grad_loss,
                                   T* grad_raw, int count) {
  // Nearly every value is 0, so a block first clears its own rows with coalesced vector stores.
  constexpr int VECTOR_SIZE = 16 / sizeof(T);
  const int field_count = FIRST_CLASS + inputs.class_count, first = blockIdx.x * THREADS;
  const int value_count = min(THREADS, count - first) * field_count;
  T* rows = grad_raw + first * field_count;
  for (int i = threadIdx.x; i < value_count / VECTOR_SIZE; i += THREADS)
    reinterpret_cast<AlignedArray<unsigned, 4>*>(rows)[i] = {};
  if (threadIdx.x < value_count % VECTOR_SIZE) rows[value_count - 1 - threadIdx.x] = T(0.f);
  __syncthreads();

  if (get_thread_index() >= count) return;
  const float scale = *grad_loss / inputs.divisor;
  compute_prediction_loss(raw, inputs, get_thread_index(), [&](int field, float grad) {
    rows[threadIdx.x * field_count + field] = T(scale * grad);
  });
}
