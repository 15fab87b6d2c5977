// Box decoding and non-maximum suppression (NMS), in two launches. The first lists the candidates,
// whose score reaches the threshold, and the second suppresses among those alone.
// scratchnet/backends/portable/detection.py is the reference.
#include "detection.cuh"

constexpr int MAX_HEADS = 8;
constexpr int NMS_THREADS = 1024;  // 32 warps of 32 lanes: a thread for each pair of 32 candidates
constexpr int LOG2_NMS_THREADS = 10;

// A row of [N, P, 6].
struct Detection {
  float corners[4], score, label;
};

// A larger key is a higher score or, of equal scores, a lower index. So keys are unique, their
// order in a list changes no result, and 0 is below every candidate's.
using Key = unsigned long long;

__device__ __forceinline__ Key make_key(float score, int index) {
  const unsigned bits = __float_as_uint(score == 0 ? 0.f : score);  // -0 equals +0
  return Key(bits >> 31 ? ~bits : bits | 1u << 31) << 32 | ~unsigned(index);
}

// With 1 label for each prediction, a candidate is a row of `decoded`, and has that row's index.
// With more, it is one class of a row: its index is label * P + row, and its key holds its score.
struct Candidates {
  OPTIONAL long long* keys;  // [N, labels_per_prediction * P]; counts[n] of each row are set
  OPTIONAL int* counts;      // [N], zeros at first
  int labels_per_prediction;
};

__device__ __forceinline__ long long* get_keys(const Candidates& candidates, int image,
                                               int prediction_count) {
  return candidates.keys + image * candidates.labels_per_prediction * prediction_count;
}

__device__ __forceinline__ Detection load_candidate(const Candidates& candidates,
                                                    const Detection* rows, int prediction_count,
                                                    Key key) {
  const int index = ~unsigned(key);
  if (candidates.labels_per_prediction == 1) return rows[index];
  Detection detection = rows[index % prediction_count];
  detection.score = __uint_as_float(unsigned(key >> 32) ^ 1u << 31);  // it is never negative
  detection.label = index / prediction_count;
  return detection;
}

__device__ __forceinline__ void append_candidate(const Candidates& candidates, int image,
                                                 int prediction_count, float score, int index) {
  const int slot = atomicAdd(candidates.counts + image, 1);
  get_keys(candidates, image, prediction_count)[slot] = make_key(score, index);
}

// One head's raw predictions [N, prediction_count, 5 + classes], in either type.
struct Head {
  OPTIONAL const Half* half_values;
  OPTIONAL const float* float_values;
  int first_prediction;
  int prediction_count;
};

struct Heads {
  Head items[MAX_HEADS];
  int count;
};

// Returns false, with `detection` unset, if the objectness alone is below `score_threshold`.
template <typename T>
__device__ __forceinline__ bool decode_prediction(const T* raw, const float* priors, int index,
                                                  int class_count, float score_threshold,
                                                  Detection& detection) {
  const float objectness = sigmoid(raw[OBJECTNESS]);
  if (objectness < score_threshold) return false;
  const Box box = decode_box(raw, load_prior(priors, index));
  int label = 0;
  float max_logit = raw[FIRST_CLASS];
#pragma unroll 8
  for (int k = 1; k < class_count; ++k) {
    const float logit = raw[FIRST_CLASS + k];
    if (logit > max_logit) max_logit = logit, label = k;
  }
  detection = {{box.low[0], box.low[1], box.high[0], box.high[1]},
               objectness * sigmoid(max_logit),
               float(label)};
  return true;
}

// Lists the candidates and writes their rows of `decoded` [N, P, 6]; other rows may stay unset.
// With no list and a threshold of 0, it writes every row. The grid is (predictions, N, heads).
__global__ void decode_boxes(Heads heads, const float* priors, float* decoded,
                             Candidates candidates, int prediction_count, int class_count,
                             float score_threshold) {
  const Head head = heads.items[blockIdx.z];
  const int image = blockIdx.y, index_in_head = get_thread_index();
  if (index_in_head >= head.prediction_count) return;
  const int index = head.first_prediction + index_in_head;
  const int offset = (image * head.prediction_count + index_in_head) * (FIRST_CLASS + class_count);
  Detection detection;
  const auto decode_from = [&](auto* values) {
    return decode_prediction(values + offset, priors, index, class_count, score_threshold,
                             detection);
  };
  if (!(head.half_values ? decode_from(head.half_values) : decode_from(head.float_values))) return;
  reinterpret_cast<Detection*>(decoded)[image * prediction_count + index] = detection;
  if (!(candidates.keys && detection.score >= score_threshold)) return;
  if (candidates.labels_per_prediction == 1)
    return append_candidate(candidates, image, prediction_count, detection.score, index);
  const auto load_probability = [&](int field) {
    return sigmoid(head.half_values ? float(head.half_values[offset + field])
                                    : head.float_values[offset + field]);
  };
  const float objectness = load_probability(OBJECTNESS);
  for (int label = 0; label < class_count; ++label) {
    const float score = objectness * load_probability(FIRST_CLASS + label);
    if (score >= score_threshold)
      append_candidate(candidates, image, prediction_count, score,
                       label * prediction_count + index);
  }
}

// Lists the candidates among rows that are already decoded. The grid is (predictions, N).
__global__ void list_candidates(const float* decoded, Candidates candidates, int prediction_count,
                                float score_threshold) {
  const int image = blockIdx.y, index = get_thread_index();
  if (index >= prediction_count) return;
  const Detection* rows = reinterpret_cast<const Detection*>(decoded) + image * prediction_count;
  if (rows[index].score >= score_threshold)
    append_candidate(candidates, image, prediction_count, rows[index].score, index);
}

// Every thread of the block must call each of the next three functions.

// Returns the sum of `value` over this thread and those before it.
__device__ __forceinline__ int compute_prefix_sum(int value) {
  __shared__ int warp_totals[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_sync(~0u, value, max(lane - distance, 0));
    if (lane >= distance) value += earlier;
  }
  if (lane == 31) warp_totals[warp] = value;
  __syncthreads();
  for (int earlier = 0; earlier < warp; ++earlier) value += warp_totals[earlier];
  return value;
}

// Radix select. Over NMS_THREADS keys lie in [lower, upper]; returns a bound such that between 1
// and NMS_THREADS of them lie in [bound, upper].
__device__ __forceinline__ Key select_lower_bound(const long long* keys, int key_count, Key lower,
                                                  Key upper) {
  __shared__ int histogram[NMS_THREADS];  // bin 0 has the largest keys
  while (true) {
    const int shift = max(64 - __clzll(upper - lower) - LOG2_NMS_THREADS, 0);
    histogram[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < key_count; i += NMS_THREADS) {
      const Key key = keys[i];
      if (lower <= key && key <= upper) atomicAdd(&histogram[(upper - key) >> shift], 1);
    }
    __syncthreads();
    const int cumulative_count = compute_prefix_sum(histogram[threadIdx.x]);
    const Key empty_bins = __syncthreads_count(cumulative_count == 0);
    const Key fitting_bins = __syncthreads_count(cumulative_count <= NMS_THREADS);
    if (fitting_bins > empty_bins) return upper - (fitting_bins << shift) + 1;
    upper -= empty_bins << shift;  // the first occupied bin is too full, so divide it again
    if ((upper - lower) >> shift) lower = upper - (Key(1) << shift) + 1;
  }
}

// Bitonic sort of a key for each thread, in descending order. Threads from `count` on hold 0. The
// two shared buffers of `exchange` alternate, which saves a barrier for each step.
__device__ __forceinline__ Key sort_descending(Key key, int count, Key (*exchange)[NMS_THREADS]) {
  int buffer = 0;
  for (int run = 2; run < 2 * count; run *= 2) {
    for (int distance = run / 2; distance; distance /= 2) {
      Key other;
      if (distance < 32) {
        other = __shfl_xor_sync(~0u, key, distance);
      } else {
        exchange[buffer][threadIdx.x] = key;
        __syncthreads();
        other = exchange[buffer][threadIdx.x ^ distance];
        buffer ^= 1;
      }
      const bool takes_larger = !(threadIdx.x & distance) == !(threadIdx.x & run);
      if ((other > key) == takes_larger) key = other;
    }
  }
  return key;
}

__device__ __forceinline__ bool is_duplicate(const Box& a, float a_label, const Box& b,
                                             float b_label, float iou_threshold) {
  return a_label == b_label && !(compute_iou(a, b) <= iou_threshold);
}

// Candidates in descending order of score. As they are resolved, the kept ones move to the front.
struct Chunk {
  Box boxes[NMS_THREADS];
  float scores[NMS_THREADS], labels[NMS_THREADS];
};

// Greedy NMS of the first `count` candidates, 32 at a time, until `max_kept` are kept. Returns how
// many are kept, which may exceed `max_kept`. Every thread of the block must call this.
__device__ __forceinline__ int suppress_chunk(Chunk& chunk, int count, int max_kept,
                                              float iou_threshold) {
  __shared__ unsigned suppressed_masks[32];  // [w]: candidates that warp w's kept boxes suppress
  __shared__ unsigned duplicate_masks[32];   // [c]: the better candidates that duplicate c
  __shared__ int shared_kept_count;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned lower_lanes = (1u << lane) - 1;
  int kept_count = 0;
  for (int start = 0; start < count && kept_count < max_kept; start += 32) {
    const int slot = min(start + lane, count - 1), warp_slot = min(start + warp, count - 1);
    const Box box = chunk.boxes[slot];
    const float score = chunk.scores[slot], label = chunk.labels[slot];
    const auto duplicates = [&](int other) {
      return is_duplicate(box, label, chunk.boxes[other], chunk.labels[other], iou_threshold);
    };
    bool is_suppressed = start + lane >= count;
    for (int kept = warp; kept < kept_count; kept += 32) is_suppressed |= duplicates(kept);
    const unsigned suppressed_mask = __ballot_sync(~0u, is_suppressed);
    const unsigned duplicate_mask = __ballot_sync(~0u, lane < warp && duplicates(warp_slot));
    if (lane == 0) suppressed_masks[warp] = suppressed_mask, duplicate_masks[warp] = duplicate_mask;
    __syncthreads();

    if (warp == 0) {
      unsigned remaining = ~0u;
#pragma unroll
      for (int other = 0; other < 32; ++other) remaining &= ~suppressed_masks[other];
      // After i iterations the first i candidates are right, and the only fixed point is the greedy
      // result. Chains of suppression are short, so it takes 2 or 3 iterations, not 32.
      unsigned kept_mask = remaining, previous_mask;
      do {
        previous_mask = kept_mask;
        kept_mask = remaining & __ballot_sync(~0u, !(duplicate_masks[lane] & previous_mask));
      } while (kept_mask != previous_mask);
      if (kept_mask >> lane & 1) {
        const int kept = kept_count + __popc(kept_mask & lower_lanes);
        chunk.boxes[kept] = box, chunk.scores[kept] = score, chunk.labels[kept] = label;
      }
      if (lane == 0) shared_kept_count = kept_count + __popc(kept_mask);
    }
    __syncthreads();
    kept_count = shared_kept_count;
  }
  return kept_count;
}

// Per-class NMS, with a block for each image. Writes all of `detections` [N, max_detections, 6]:
// the kept rows of `decoded` in descending order of score, then zeros. Candidates go through shared
// memory in chunks of at most NMS_THREADS, best first, so there may be any number of them.
__global__ void __launch_bounds__(NMS_THREADS, 1)
    nms(const float* decoded, Candidates candidates, float* detections, int prediction_count,
        float score_threshold, float iou_threshold, int max_detections) {
  __shared__ Chunk chunk;
  __shared__ Key key_buffers[2][NMS_THREADS];
  __shared__ int selected_count;
  Key* selected_keys = key_buffers[0];
  const int thread = threadIdx.x;
  const Detection* rows =
      reinterpret_cast<const Detection*>(decoded) + blockIdx.x * prediction_count;
  Detection* output = reinterpret_cast<Detection*>(detections) + blockIdx.x * max_detections;
  const long long* keys = get_keys(candidates, blockIdx.x, prediction_count);
  const int key_count = candidates.counts[blockIdx.x];
  const Key min_key =
      make_key(score_threshold, candidates.labels_per_prediction * prediction_count);

  int output_count = 0;
  Key upper = ~Key(0);
  for (int remaining = key_count; remaining && output_count < max_detections;) {
    int count = key_count;
    Key key = 0;
    if (key_count <= NMS_THREADS) {
      if (thread < count) key = keys[thread];
    } else {
      if (thread == 0) selected_count = 0;
      __syncthreads();  // also publishes the previous chunk's output
      const Key lower =
          remaining > NMS_THREADS ? select_lower_bound(keys, key_count, min_key, upper) : min_key;
#pragma unroll 4
      for (int i = thread; i < key_count; i += NMS_THREADS) {
        const Key other = keys[i];
        if (lower <= other && other <= upper) selected_keys[atomicAdd(&selected_count, 1)] = other;
      }
      __syncthreads();
      count = selected_count;
      if (thread < count) key = selected_keys[thread];
      upper = lower - 1;
    }
    remaining -= count;

    if (key && output_count) {  // a candidate that an earlier chunk suppresses sorts to the end
      const Detection row = load_candidate(candidates, rows, prediction_count, key);
      for (int i = 0; key && i < output_count; ++i)
        if (is_duplicate(load_box(row.corners), row.label, load_box(output[i].corners),
                         output[i].label, iou_threshold))
          key = 0;
    }
    key = sort_descending(key, count, key_buffers);
    if (key) {
      const Detection row = load_candidate(candidates, rows, prediction_count, key);
      chunk.boxes[thread] = load_box(row.corners);
      chunk.scores[thread] = row.score, chunk.labels[thread] = row.label;
    }
    count = __syncthreads_count(key != 0);

    const int max_kept = max_detections - output_count;
    const int kept_count = min(suppress_chunk(chunk, count, max_kept, iou_threshold), max_kept);
    if (thread < kept_count) {
      const Box box = chunk.boxes[thread];
      output[output_count + thread] = {{box.low[0], box.low[1], box.high[0], box.high[1]},
                                       chunk.scores[thread],
                                       chunk.labels[thread]};
    }
    output_count += kept_count;
  }
  for (int i = output_count + thread; i < max_detections; i += NMS_THREADS) output[i] = {};
}
