// Optimizer steps on the flat array of all parameters, dynamic loss scaling, and weight averaging.
//
// Whatever changes between steps is read from memory, so the host never waits and never decides.
// Every `counter` starts at 0, and lets the last block write a value that all blocks read.
#include "reduce.cuh"

constexpr int MAX_SEGMENTS = 164;  // a launch's arguments are limited to 4 KB
constexpr int CHUNK_SIZE = 4096;   // elements of a segment that one block takes

static_assert(MAX_SEGMENTS <= 256 && CHUNK_SIZE % (4 * THREADS) == 0);

using Float4 = AlignedArray<float, 4>;

struct Segment {
  const float* source;
  float* destination;
  int size;
  int first_block;
};

// The addresses travel with the launch: a table in device memory would need an upload, which a
// graph can't hold.
struct SegmentList {
  Segment items[MAX_SEGMENTS];
  int count;
};

// destination = combine(source, destination) on `size` elements. All loads precede all stores.
template <int VECTOR_SIZE, bool READS_DESTINATION, typename Combine>
__device__ __forceinline__ void combine_vectors(const float* source, float* destination, int size,
                                                Combine combine) {
  using Vector = AlignedArray<float, VECTOR_SIZE>;
  constexpr int LOADS = CHUNK_SIZE / VECTOR_SIZE / THREADS;
  Vector values[LOADS], previous[LOADS] = {};
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    const int index = min(i * THREADS + int(threadIdx.x), size / VECTOR_SIZE - 1);
    values[i] = reinterpret_cast<const Vector*>(source)[index];
    if (READS_DESTINATION) previous[i] = reinterpret_cast<Vector*>(destination)[index];
  }
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
#pragma unroll
    for (int k = 0; k < VECTOR_SIZE; ++k) values[i][k] = combine(values[i][k], previous[i][k]);
    const int index = i * THREADS + threadIdx.x;
    if (index < size / VECTOR_SIZE) reinterpret_cast<Vector*>(destination)[index] = values[i];
  }
}

// The same on this block's chunk, with 16-byte accesses wherever its alignment allows.
template <bool READS_DESTINATION, typename Combine>
__device__ __forceinline__ void combine_chunk(const SegmentList& segments, Combine combine) {
  const Segment segment = find_task(segments);
  const int start = (blockIdx.x - segment.first_block) * CHUNK_SIZE;
  const int size = min(segment.size - start, CHUNK_SIZE);
  const float* source = segment.source + start;
  float* destination = segment.destination + start;
  using Address = unsigned long long;
  if ((Address(source) | Address(destination) | size * sizeof(float)) % sizeof(Float4) == 0)
    combine_vectors<4, READS_DESTINATION>(source, destination, size, combine);
  else
    combine_vectors<1, READS_DESTINATION>(source, destination, size, combine);
}

struct LossScaleState {
  OPTIONAL float* scale;
  OPTIONAL float* growth_tracker;  // steps since the scale last changed
  OPTIONAL float* inv_scale;
  int growth_interval;
};

// Each destination = its source. With `overflow`, set it to 1 if any value is not finite.
//
// With `counter`, given to the last of a step's launches, update the loss scale: an overflow halves
// it and sets *inv_scale to 0, and `growth_interval` steps with none double it.
__global__ void gather_segments(SegmentList segments, OPTIONAL int* overflow, OPTIONAL int* counter,
                                LossScaleState state) {
  bool is_finite = true;
  combine_chunk<false>(segments, [&](float value, float) {
    is_finite &= isfinite(value);
    return value;
  });
  if (overflow && !is_finite) *overflow = 1;
  if (!counter || !is_last_block(counter, gridDim.x) || threadIdx.x > 0) return;
  const float scale = *state.scale, step_count = *state.growth_tracker + 1;
  const bool has_overflow = *overflow, grows = step_count >= state.growth_interval;
  *state.inv_scale = has_overflow ? 0 : 1 / scale;
  *state.scale = has_overflow ? scale / 2 : grows ? scale * 2 : scale;
  *state.growth_tracker = has_overflow || grows ? 0 : step_count;
}

// Each destination moves toward its source by max(min_weight, warmup / (warmup + *update_count)).
// With `counter`, given to the last of an update's launches, increment *update_count.
__global__ void average_segments(SegmentList segments, float* update_count, float min_weight,
                                 float warmup, OPTIONAL int* counter) {
  const float previous_count = *update_count;
  const float weight = fmaxf(min_weight, warmup / (previous_count + warmup));
  combine_chunk<true>(
      segments, [&](float value, float average) { return average + weight * (value - average); });
  if (counter && is_last_block(counter, gridDim.x) && threadIdx.x == 0)
    *update_count = previous_count + 1;
}

// What all optimizers take. Gradients are multiplied by *inv_scale, and 0 there skips the step.
// The first `decayed_count` weights decay.
struct StepArguments {
  float* weights;
  float* grads;
  const float* lr;
  OPTIONAL const float* inv_scale;
  float weight_decay;
  int decayed_count;
  int count;
  int vector_count;  // count / 4 if all arrays are aligned to 16 bytes, or else 0
};

// Call update(weight, unscaled grad, weight_decay, get_state) on each element, in a grid-stride
// loop. get_state(s) is a reference to that element of state_arrays[s].
template <int STATE_COUNT, typename Update>
__device__ __forceinline__ void update_weights(const StepArguments& arguments, float inv_scale,
                                               float* const (&state_arrays)[STATE_COUNT],
                                               Update update) {
  auto update_vector = [&](auto weights, int start) {
    using Vector = decltype(weights);
    auto get_vector = [&](float* array) { return reinterpret_cast<Vector*>(array + start); };
    weights = *get_vector(arguments.weights);
    const Vector grads = *get_vector(arguments.grads);
    Vector states[STATE_COUNT];
#pragma unroll
    for (int s = 0; s < STATE_COUNT; ++s) states[s] = *get_vector(state_arrays[s]);
#pragma unroll
    for (int k = 0; k < int(sizeof(Vector) / sizeof(float)); ++k) {
      const float weight_decay = start + k < arguments.decayed_count ? arguments.weight_decay : 0;
      update(weights[k], grads[k] * inv_scale, weight_decay,
             [&](int s) -> float& { return states[s][k]; });
    }
    *get_vector(arguments.weights) = weights;
#pragma unroll
    for (int s = 0; s < STATE_COUNT; ++s) *get_vector(state_arrays[s]) = states[s];
  };
  const int thread = get_thread_index(), stride = gridDim.x * THREADS;
  for (int i = thread; i < arguments.vector_count; i += stride) update_vector(Float4{}, 4 * i);
  for (int i = 4 * arguments.vector_count + thread; i < arguments.count; i += stride)
    update_vector(AlignedArray<float, 1>{}, i);
}

__global__ void sgd_update(StepArguments arguments, float* momentum_buffer, float momentum,
                           bool nesterov) {
  const float lr = *arguments.lr, inv_scale = arguments.inv_scale ? *arguments.inv_scale : 1;
  if (inv_scale == 0) return;
  update_weights(arguments, inv_scale, {momentum_buffer},
                 [&](float& weight, float grad, float weight_decay, auto get_state) {
                   float& buffer = get_state(0);
                   grad += weight_decay * weight;
                   buffer = momentum * buffer + grad;
                   weight -= lr * (nesterov ? grad + momentum * buffer : buffer);
                 });
}

// It takes 1 - beta, which a float holds with more digits than a beta near 1. Unless `is_decoupled`
// this is Adam, whose weight decay is added to the gradient.
__global__ void adamw_update(StepArguments arguments, float* exp_avg, float* exp_avg_sq,
                             float* step_count, int* counter, float one_minus_beta1,
                             float one_minus_beta2, float eps, bool is_decoupled) {
  const float lr = *arguments.lr, inv_scale = arguments.inv_scale ? *arguments.inv_scale : 1;
  const float step = *step_count + 1;
  if (inv_scale == 0) return;
  // The bias corrections are 1 - beta^step.
  const float inverse_bias_correction1 = -1 / expm1f(step * log1pf(-one_minus_beta1));
  const float inverse_bias_correction2 = -1 / expm1f(step * log1pf(-one_minus_beta2));
  update_weights(arguments, inv_scale, {exp_avg, exp_avg_sq},
                 [&](float& weight, float grad, float weight_decay, auto get_state) {
                   float &m = get_state(0), &v = get_state(1);
                   if (!is_decoupled) grad += weight_decay * weight, weight_decay = 0;
                   m += one_minus_beta1 * (grad - m);
                   v += one_minus_beta2 * (grad * grad - v);
                   const float denominator = sqrtf(v * inverse_bias_correction2) + eps;
                   const float update = m * inverse_bias_correction1 / denominator;
                   weight -= lr * (update + weight_decay * weight);
                 });
  if (is_last_block(counter, gridDim.x) && threadIdx.x == 0) *step_count = step;
}

__global__ void rmsprop_update(StepArguments arguments, float* square_avg, float* momentum_buffer,
                               float one_minus_alpha, float eps, float momentum) {
  const float lr = *arguments.lr, inv_scale = arguments.inv_scale ? *arguments.inv_scale : 1;
  if (inv_scale == 0) return;
  update_weights(arguments, inv_scale, {square_avg, momentum_buffer},
                 [&](float& weight, float grad, float weight_decay, auto get_state) {
                   float &v = get_state(0), &buffer = get_state(1);
                   grad += weight_decay * weight;
                   v += one_minus_alpha * (grad * grad - v);
                   buffer = momentum * buffer + grad / (sqrtf(v) + eps);
                   weight -= lr * buffer;
                 });
}
