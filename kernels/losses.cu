// Log-softmax and cross-entropy of logits[row_count, class_count]. A warp takes a row.
#include "reduce.cuh"

// The calling warp's row. get_thread_index() would overflow from 2^26 rows, as of pixels.
__device__ __forceinline__ int get_warp_row() {
  return blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
}

// Every lane of the warp must construct this.
struct LogSoftmax {
  float maximum = -INFINITE, log_sum;

  __device__ LogSoftmax(const float* row, int class_count) {
    const int lane = threadIdx.x % 32;
    for (int k = lane; k < class_count; k += 32) maximum = fmaxf(maximum, row[k]);
    maximum = warp_max(maximum);
    float sum = 0;
    for (int k = lane; k < class_count; k += 32) sum += expf(row[k] - maximum);
    log_sum = logf(warp_sum(sum));
  }

  // The two terms stay apart, since a large maximum would round away the digits of the other.
  __device__ float operator()(float logit) const { return logit - maximum - log_sum; }
};

__global__ void log_softmax(const float* logits, float* y, int row_count, int class_count) {
  const int row = get_warp_row(), start = row * class_count;
  if (row >= row_count) return;
  const LogSoftmax get_log_probability(logits + start, class_count);
  for (int k = threadIdx.x % 32; k < class_count; k += 32)
    y[start + k] = get_log_probability(logits[start + k]);
}

// Exactly one pointer is not null. A label outside the classes gives a row of NaN.
struct Targets {
  OPTIONAL const float* probabilities;
  OPTIONAL const int* labels32;
  OPTIONAL const long long* labels64;
  float label_smoothing;
  int ignore_index;
};

__device__ __forceinline__ long long get_label(const Targets& targets, int row) {
  return targets.labels32 ? targets.labels32[row] : targets.labels64[row];
}

// kept_count = the number of labels that are not `ignore_index`. It runs as one block.
__global__ void count_labels(Targets targets, float* kept_count, int row_count) {
  float count = 0;
  for (int row = threadIdx.x; row < row_count; row += THREADS)
    count += get_label(targets, row) != targets.ignore_index;
  count = block_sum(count);
  if (threadIdx.x == 0) *kept_count = count;
}

// loss = the mean over rows of -sum(target * log_softmax(logits)), and grad is its gradient.
// With labels, the mean is over the `kept_count` rows from `count_labels`.
// The last block adds up `row_losses`, which is scratch space. `counter` starts at 0.
__global__ void cross_entropy(const float* logits, Targets targets, float* loss, float* grad,
                              OPTIONAL const float* kept_count, float* row_losses, int* counter,
                              int row_count, int class_count) {
  const float divisor = kept_count ? *kept_count : row_count;
  const int row = get_warp_row(), lane = threadIdx.x % 32, start = row * class_count;
  if (row < row_count) {
    const long long label = targets.probabilities ? 0 : get_label(targets, row);
    const bool is_ignored = !targets.probabilities && label == targets.ignore_index;
    auto get_target = [&](int k) {
      if (is_ignored) return 0.f;
      const float one_hot = 0 <= label && label < class_count ? k == label : INFINITE * 0;
      const float target = targets.probabilities ? targets.probabilities[start + k] : one_hot;
      return target * (1 - targets.label_smoothing) + targets.label_smoothing / class_count;
    };
    float target_sum = 0, row_loss = 0;
    for (int k = lane; k < class_count; k += 32) target_sum += get_target(k);
    target_sum = warp_sum(target_sum);
    const LogSoftmax get_log_probability(logits + start, class_count);
    for (int k = lane; k < class_count; k += 32) {
      const float target = get_target(k), log_probability = get_log_probability(logits[start + k]);
      if (target != 0) row_loss -= target * log_probability;  // a masked logit is -inf
      grad[start + k] = is_ignored ? 0 : (expf(log_probability) * target_sum - target) / divisor;
    }
    row_loss = warp_sum(row_loss);
    if (lane == 0) row_losses[row] = row_loss;
  }
  if (!is_last_block(counter, gridDim.x)) return;
  float sum = 0;
  for (int i = threadIdx.x; i < row_count; i += THREADS) sum += row_losses[i];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *loss = sum / divisor;
}
