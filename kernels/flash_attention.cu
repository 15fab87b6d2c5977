// Scaled dot-product attention on tensor cores, after FlashAttention-2 (Dao, 2023). The scores
// never leave registers, and the backward pass recomputes them.
//
// A block owns ATTENTION_TILE rows of one head, 16 for each warp, which it holds as mma operands.
// The other side's rows, the columns of its scores, pass through shared memory a tile at a time.
// Rows are queries, except in attention_backward_keys. So each output has one writer, which adds
// its terms in a fixed order.
#include "attention_mask.cuh"
#include "gemm.cuh"
#include "random.cuh"

constexpr int ATTENTION_THREADS = 128;
constexpr int ATTENTION_TILE = 64;
constexpr int ATTENTION_STAGES = 2;
constexpr int BACKWARD_COLUMNS = 32;  // at a time, since the backward pass needs more registers

// Float16 [batch, head, row, 8 * vectors]. Strides count vectors of eight.
struct HeadArray {
  Half* data;
  int batch_stride;
  int head_stride;
  int row_stride;
  int vectors;  // features up to HEAD_SIZE are read as zeros
};

// The mask that dropout.cu would draw for the weights [batch, head, query, key].
struct AttentionDropout {
  OPTIONAL const unsigned* key;  // null if no weight is dropped
  unsigned threshold;
  float scale;
};

struct AttentionProblem {
  HeadArray query;
  HeadArray key;
  HeadArray value;
  HeadArray output;
  float* statistics;  // a QueryStatistics for each [batch, head, query]
  AttentionMask mask;
  AttentionDropout dropout;
  FastDivmod head_count;
  int query_count;
  int key_count;
  float scale;
};

// A query's weights are exp(score - shift) * inverse_sum. One logarithm can't replace the two,
// since a large additive mask would round away the sum.
struct alignas(16) QueryStatistics {
  float shift, inverse_sum;
  float delta;  // output . output_grad, which attention_backward_queries fills in
};

// One head of a HeadArray.
struct HeadMatrix {
  Vector* data;
  int row_stride, row_count, vectors;

  __device__ bool contains(int row, int vector) const {
    return row < row_count && vector < vectors;
  }

  // The pair of features in which the calling thread's accumulators lie.
  __device__ unsigned& get_word(int row, int vector) const {
    return data[row * row_stride + vector].words[threadIdx.x % 4];
  }
};

template <int HEAD_SIZE>
struct AttentionBlock {
  // What run_pipeline needs of a tile.
  static constexpr int SLABS = 1, N = HEAD_SIZE, STAGES = ATTENTION_STAGES;
  static constexpr bool WGMMA = false;
  using Accumulators = float[SLABS][N / 8][4];

  // A tile is stored as planes, as in gemm.cuh, which are staggered to avoid bank conflicts.
  static constexpr int PLANES = HEAD_SIZE / 8, PLANE_SIZE = ATTENTION_TILE + 8 / PLANES;
  static constexpr int TILE_SIZE = PLANES * PLANE_SIZE;
  static constexpr int TILE_SLOTS = PLANES * ATTENTION_TILE / ATTENTION_THREADS;
  using RowOperand = unsigned[HEAD_SIZE / 16][4];

  const AttentionProblem& problem;
  int batch, head, tile, warp_row;

  __device__ AttentionBlock(const AttentionProblem& problem, FastDivmod tile_count)
      : problem(problem) {
    const Divmod block = divmod(blockIdx.x, tile_count);
    const Divmod matrix = divmod(block.quotient, problem.head_count);
    batch = matrix.quotient, head = matrix.remainder, tile = block.remainder;
    warp_row = tile * ATTENTION_TILE + threadIdx.x / 32 * 16;
  }

  // Element e of a thread's accumulators [j][e] is in row get_row(e / 2), column get_column(j, e).
  __device__ int get_row(int half) const { return warp_row + 8 * half + threadIdx.x / 4 % 8; }
  __device__ static int get_column(int j, int e) { return 8 * j + threadIdx.x % 4 * 2 + e % 2; }

  __device__ HeadMatrix select_head(const HeadArray& array, int row_count) const {
    const int offset = batch * array.batch_stride + head * array.head_stride;
    return {reinterpret_cast<Vector*>(array.data) + offset, array.row_stride, row_count,
            array.vectors};
  }

  __device__ QueryStatistics* get_statistics(int query) const {
    return reinterpret_cast<QueryStatistics*>(problem.statistics) +
           (batch * problem.head_count.value + head) * problem.query_count + query;
  }

  __device__ __forceinline__ void load_rows(RowOperand& rows, const HeadMatrix& matrix) const {
#pragma unroll
    for (int i = 0; i < 2 * PLANES; ++i) {
      const int row = get_row(i % 2), vector = i / 2;
      rows[i / 4][i % 4] = matrix.contains(row, vector) ? matrix.get_word(row, vector) : 0;
    }
  }

  // Stores each of the thread's two rows times its factor.
  __device__ __forceinline__ void store_rows(const HeadMatrix& matrix, const Accumulators& sums,
                                             float factor0, float factor1) const {
#pragma unroll
    for (int i = 0; i < 2 * PLANES; ++i) {
      const float factor = i % 2 ? factor1 : factor0, *pair = sums[0][i / 2] + i % 2 * 2;
      if (matrix.contains(get_row(i % 2), i / 2))
        matrix.get_word(get_row(i % 2), i / 2) = cvt_f16x2_f32(pair[0] * factor, pair[1] * factor);
    }
  }

  // Lists for run_pipeline the copies of a tile of `matrix` to tile `index` of a stage.
  template <typename Copy>
  __device__ __forceinline__ static void copy_tile(Copy copy, int index, const HeadMatrix& matrix,
                                                   int first_row) {
#pragma unroll
    for (int slot = 0; slot < TILE_SLOTS; ++slot) {
      const int plane = threadIdx.x % PLANES;
      const int row = threadIdx.x / PLANES + slot * (ATTENTION_THREADS / PLANES);
      copy(index * TILE_SLOTS + slot, index * TILE_SIZE + plane * PLANE_SIZE + row,
           get_vector(matrix.data, (first_row + row) * matrix.row_stride + plane),
           matrix.contains(first_row + row, plane));
    }
  }

  // products = rows times the transpose of the 8 * COUNT rows of a tile that start at `address`
  template <int COUNT>
  __device__ __forceinline__ static void multiply_rows(float (&products)[COUNT][4],
                                                       const RowOperand& rows, unsigned address) {
    address += threadIdx.x / 8 % 2 * PLANE_SIZE + threadIdx.x / 16 % 2 * 8 + threadIdx.x % 8;
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) products[i / 4][i % 4] = 0;
#pragma unroll
    for (int k = 0; k < HEAD_SIZE / 16; ++k)
#pragma unroll
      for (int j = 0; j < COUNT; j += 2) {
        unsigned b[4];
        load_fragments<false>(b, address + 2 * k * PLANE_SIZE + 8 * j);
        mma(products[j], rows[k], b[0], b[1]);
        mma(products[j + 1], rows[k], b[2], b[3]);
      }
  }

  // sums += weights, rounded to float16, times the 8 * COUNT rows of a tile at `address`. Two
  // adjacent accumulator fragments have the layout of one operand fragment.
  template <int COUNT>
  __device__ __forceinline__ static void accumulate_weighted_rows(Accumulators& sums,
                                                                  const float (&weights)[COUNT][4],
                                                                  unsigned address) {
    address += threadIdx.x / 16 % 2 * PLANE_SIZE + threadIdx.x % 16;
#pragma unroll
    for (int k = 0; k < COUNT; k += 2) {
      unsigned a[4];
#pragma unroll
      for (int i = 0; i < 4; ++i)
        a[i] = cvt_f16x2_f32(weights[k + i / 2][i % 2 * 2], weights[k + i / 2][i % 2 * 2 + 1]);
#pragma unroll
      for (int j = 0; j < PLANES; j += 2) {
        unsigned b[4];
        load_fragments<true>(b, address + j * PLANE_SIZE + 8 * k);
        mma(sums[0][j], a, b[0], b[1]);
        mma(sums[0][j + 1], a, b[2], b[3]);
      }
    }
  }

  // The scaled and masked scores from `first_column` on, which are -inf outside the problem.
  template <bool ROWS_ARE_KEYS, int COUNT>
  __device__ __forceinline__ void compute_scores(float (&scores)[COUNT][4], const RowOperand& rows,
                                                 unsigned address, int first_column) const {
    multiply_rows(scores, rows, address);
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) scores[i / 4][i % 4] *= problem.scale;
    const AttentionMask& mask = problem.mask;
    const int first_query = ROWS_ARE_KEYS ? first_column : warp_row;
    const int last_key = ROWS_ARE_KEYS ? warp_row + 15 : first_column + 8 * COUNT - 1;
    const bool has_excluded_keys =
        last_key >= problem.key_count || (mask.is_causal && last_key > first_query);
    if (!(has_excluded_keys || mask.is_visible || mask.addends)) return;
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i) {
      const int row = get_row(i / 2 % 2), column = first_column + get_column(i / 4, i);
      const int query = ROWS_ARE_KEYS ? column : row, key = ROWS_ARE_KEYS ? row : column;
      float& score = scores[i / 4][i % 4];
      const bool exists = query < problem.query_count && key < problem.key_count;
      score = exists ? apply_mask(mask, score, batch, head, query, key) : -INFINITE;
    }
  }

  // Returns a bit for each of the thread's weights from `first_column` on: whether it is kept.
  template <bool ROWS_ARE_KEYS, int COUNT>
  __device__ __forceinline__ unsigned draw_dropout_mask(int first_column) const {
    static_assert(4 * COUNT <= 32);
    if (!problem.dropout.key) return ~0u;
    const unsigned random_key = *problem.dropout.key;
    const unsigned first_query = (batch * problem.head_count.value + head) * problem.query_count;
    unsigned is_kept = 0;
#pragma unroll 4
    for (int i = 0; i < 4 * COUNT; ++i) {
      const int row = get_row(i / 2 % 2), column = first_column + get_column(i / 4, i);
      const int query = ROWS_ARE_KEYS ? column : row, key = ROWS_ARE_KEYS ? row : column;
      const unsigned bits = draw_bits(random_key, (first_query + query) * problem.key_count + key);
      is_kept |= unsigned(bits >= problem.dropout.threshold) << i;
    }
    return is_kept;
  }

  template <int COUNT>
  __device__ __forceinline__ void apply_dropout(float (&values)[COUNT][4], unsigned is_kept) const {
    if (!problem.dropout.key) return;
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i)
      values[i / 4][i % 4] *= is_kept >> i & 1 ? problem.dropout.scale : 0;
  }

  // Clears `sums`, and calls consume(first_key, address) for every COLUMNS keys that the warp's
  // queries may see. The keys are at that address in shared memory, and their values a tile later.
  template <int COLUMNS, typename Consume>
  __device__ __forceinline__ void for_each_key_tile(Accumulators& sums, Consume consume) const {
    const HeadMatrix key = select_head(problem.key, problem.key_count);
    const HeadMatrix value = select_head(problem.value, problem.key_count);
    const int tile_count = (problem.key_count + ATTENTION_TILE - 1) / ATTENTION_TILE;
    const Pipeline pipeline = {static_cast<Vector*>(get_dynamic_shared()), 2 * TILE_SIZE,
                               problem.mask.is_causal ? min(tile + 1, tile_count) : tile_count};
    const int key_end = warp_row < problem.query_count ? problem.key_count : 0;
    int first_key;
    run_pipeline<AttentionBlock, 2 * TILE_SLOTS>(
        sums, pipeline,
        [&](int step, auto copy) {
          copy_tile(copy, 0, key, step * ATTENTION_TILE);
          copy_tile(copy, 1, value, step * ATTENTION_TILE);
        },
        [] {}, [&](int step, Vector*) { first_key = step * ATTENTION_TILE; },
        [&](unsigned stage) {
#pragma unroll 1
          for (int i = 0; i < ATTENTION_TILE && first_key + i < key_end; i += COLUMNS)
            consume(first_key + i, stage + i);
        });
  }
};

// The four lanes that hold one row of accumulators each get their total.
template <typename Combine>
__device__ __forceinline__ float reduce_row(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(~0u, value, 1));
  return combine(value, __shfl_xor_sync(~0u, value, 2));
}

__device__ __forceinline__ float sum_row(float value) {
  return reduce_row(value, [](float a, float b) { return a + b; });
}

// output = dropout(softmax(scores)) value, by the online softmax: the running sums are rescaled
// whenever a row's maximum grows. A fully masked row gives zeros.
template <CHOICES(32, 64) int HEAD_SIZE>
__global__ void __launch_bounds__(ATTENTION_THREADS, 2)
    attention_forward(AttentionProblem problem, FastDivmod tile_count) {
  using Block = AttentionBlock<HEAD_SIZE>;
  constexpr int COUNT = ATTENTION_TILE / 8;
  const Block block(problem, tile_count);
  typename Block::RowOperand queries;
  block.load_rows(queries, block.select_head(problem.query, problem.query_count));
  typename Block::Accumulators output;
  float maxima[2] = {-INFINITE, -INFINITE}, sums[2] = {};
  block.template for_each_key_tile<ATTENTION_TILE>(output, [&](int first_key, unsigned keys) {
    const unsigned is_kept = block.template draw_dropout_mask<false, COUNT>(first_key);
    float scores[COUNT][4];
    block.template compute_scores<false>(scores, queries, keys, first_key);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float maximum = maxima[half];
#pragma unroll
      for (int i = 0; i < 2 * COUNT; ++i) maximum = fmaxf(maximum, scores[i / 2][2 * half + i % 2]);
      maximum = reduce_row(maximum, [](float a, float b) { return fmaxf(a, b); });
      const float shift = get_softmax_shift(maximum), correction = __expf(maxima[half] - shift);
      maxima[half] = maximum, sums[half] *= correction;
#pragma unroll
      for (int i = 0; i < HEAD_SIZE / 4; ++i) output[0][i / 2][2 * half + i % 2] *= correction;
#pragma unroll
      for (int i = 0; i < 2 * COUNT; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        sums[half] += score = __expf(score - shift);
      }
    }
    block.apply_dropout(scores, is_kept);
    Block::accumulate_weighted_rows(output, scores, keys + Block::TILE_SIZE);
  });

  float inverse_sums[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = sum_row(sums[half]);
    inverse_sums[half] = sum == 0 ? 0 : 1 / sum;
    if (const int query = block.get_row(half); query < problem.query_count && threadIdx.x % 4 == 0)
      *block.get_statistics(query) = {get_softmax_shift(maxima[half]), inverse_sums[half], 0};
  }
  block.store_rows(block.select_head(problem.output, problem.query_count), output, inverse_sums[0],
                   inverse_sums[1]);
}

// Turns a score into its weight, and the weight's gradient into the score's.
__device__ __forceinline__ void backpropagate_softmax(float& score, float& grad,
                                                      const QueryStatistics& statistics) {
  score = __expf(score - statistics.shift) * statistics.inverse_sum;
  grad = score * (grad - statistics.delta);
}

// query_grad = scale * score_grads key. It also stores each query's `delta`.
template <CHOICES(32, 64) int HEAD_SIZE>
__global__ void __launch_bounds__(ATTENTION_THREADS, 2)
    attention_backward_queries(AttentionProblem problem, HeadArray output_grad,
                               HeadArray query_grad, FastDivmod tile_count) {
  using Block = AttentionBlock<HEAD_SIZE>;
  constexpr int COUNT = BACKWARD_COLUMNS / 8;
  const Block block(problem, tile_count);
  typename Block::RowOperand queries, outputs, output_grads;
  block.load_rows(queries, block.select_head(problem.query, problem.query_count));
  block.load_rows(outputs, block.select_head(problem.output, problem.query_count));
  block.load_rows(output_grads, block.select_head(output_grad, problem.query_count));
  QueryStatistics statistics[2] = {};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float delta = 0;
#pragma unroll
    for (int i = 0; i < HEAD_SIZE / 4; ++i) {
      const int word = i / 2 % 2 * 2 + half, bit = i % 2 * 16;
      delta += cvt_f32_f16(outputs[i / 4][word] >> bit) *
               cvt_f32_f16(output_grads[i / 4][word] >> bit);
    }
    delta = sum_row(delta);
    if (const int query = block.get_row(half); query < problem.query_count) {
      QueryStatistics& stored = *block.get_statistics(query);
      statistics[half] = {stored.shift, stored.inverse_sum, delta};
      if (threadIdx.x % 4 == 0) stored.delta = delta;
    }
  }

  typename Block::Accumulators sums;
  block.template for_each_key_tile<BACKWARD_COLUMNS>(sums, [&](int first_key, unsigned keys) {
    float scores[COUNT][4], grads[COUNT][4];
    block.template compute_scores<false>(scores, queries, keys, first_key);
    Block::multiply_rows(grads, output_grads, keys + Block::TILE_SIZE);
    block.apply_dropout(grads, block.template draw_dropout_mask<false, COUNT>(first_key));
#pragma unroll
    for (int i = 0; i < 4 * COUNT; ++i)
      backpropagate_softmax(scores[i / 4][i % 4], grads[i / 4][i % 4], statistics[i / 2 % 2]);
    Block::accumulate_weighted_rows(sums, grads, keys);
  });
  block.store_rows(block.select_head(query_grad, problem.query_count), sums, problem.scale,
                   problem.scale);
}

// key_grad = scale * score_grads' query, and value_grad = weights' output_grad, where ' transposes.
// A stage is tiles of queries, output gradients and statistics. Past the last query those are
// zeros, and so are the weights.
template <CHOICES(32, 64) int HEAD_SIZE>
__global__ void __launch_bounds__(ATTENTION_THREADS, 2)
    attention_backward_keys(AttentionProblem problem, HeadArray output_grad, HeadArray key_grad,
                            HeadArray value_grad, FastDivmod tile_count) {
  using Block = AttentionBlock<HEAD_SIZE>;
  constexpr int COUNT = BACKWARD_COLUMNS / 8, TILE_SIZE = Block::TILE_SIZE;
  const Block block(problem, tile_count);
  typename Block::RowOperand keys, values;
  block.load_rows(keys, block.select_head(problem.key, problem.key_count));
  block.load_rows(values, block.select_head(problem.value, problem.key_count));
  const HeadMatrix queries = block.select_head(problem.query, problem.query_count);
  const HeadMatrix output_grads = block.select_head(output_grad, problem.query_count);
  const int first_tile = problem.mask.is_causal ? block.tile : 0;
  const int step_count = (problem.query_count + ATTENTION_TILE - 1) / ATTENTION_TILE - first_tile;
  const Pipeline pipeline = {static_cast<Vector*>(get_dynamic_shared()),
                             2 * TILE_SIZE + ATTENTION_TILE, max(step_count, 1)};
  const int query_end = block.warp_row < problem.key_count ? problem.query_count : 0;

  typename Block::Accumulators key_sums, value_sums = {};
  int first_query;
  const QueryStatistics* statistics;
  run_pipeline<Block, 2 * Block::TILE_SLOTS + 1>(
      key_sums, pipeline,
      [&](int step, auto copy) {
        const int first = (first_tile + step) * ATTENTION_TILE, query = first + threadIdx.x;
        Block::copy_tile(copy, 0, queries, first);
        Block::copy_tile(copy, 1, output_grads, first);
        if (threadIdx.x < ATTENTION_TILE)
          copy(2 * Block::TILE_SLOTS, 2 * TILE_SIZE + threadIdx.x,
               get_vector(block.get_statistics(0), query), query < problem.query_count);
      },
      [] {},
      [&](int step, Vector* stage) {
        first_query = (first_tile + step) * ATTENTION_TILE;
        statistics = reinterpret_cast<const QueryStatistics*>(stage + 2 * TILE_SIZE);
      },
      [&](unsigned stage) {
#pragma unroll 1
        for (int i = 0; i < ATTENTION_TILE && first_query + i < query_end; i += BACKWARD_COLUMNS) {
          float scores[COUNT][4], grads[COUNT][4];
          block.template compute_scores<true>(scores, keys, stage + i, first_query + i);
          Block::multiply_rows(grads, values, stage + TILE_SIZE + i);
          const unsigned is_kept = block.template draw_dropout_mask<true, COUNT>(first_query + i);
          block.apply_dropout(grads, is_kept);
#pragma unroll
          for (int k = 0; k < 4 * COUNT; ++k)
            backpropagate_softmax(scores[k / 4][k % 4], grads[k / 4][k % 4],
                                  statistics[i + Block::get_column(k / 4, k)]);
          block.apply_dropout(scores, is_kept);
          Block::accumulate_weighted_rows(value_sums, scores, stage + TILE_SIZE + i);
          Block::accumulate_weighted_rows(key_sums, grads, stage + i);
        }
      });
  block.store_rows(block.select_head(key_grad, problem.key_count), key_sums, problem.scale,
                   problem.scale);
  block.store_rows(block.select_head(value_grad, problem.key_count), value_sums, 1, 1);
}
