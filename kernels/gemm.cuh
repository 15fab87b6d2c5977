// The main loop of a GEMM on tensor cores: float16 operands, float32 accumulators.
//
// Shared memory holds an operand as planes, [channel / 8][row][8 halves]. Any eight consecutive
// rows of a plane are a core matrix that ldmatrix reads with no bank conflict, and that an
// unswizzled wgmma descriptor can address. So one layout serves both instructions, and a
// convolution's tap is an offset in rows. Offsets and strides here count 16-byte vectors.
#pragma once
#include "common.cuh"

// Eight halves, packed in 32-bit words.
struct alignas(16) Vector {
  unsigned words[4];

  __device__ float operator[](int i) const { return cvt_f32_f16(words[i / 2] >> i % 2 * 16); }
};

// One 32-bit index costs fewer instructions and registers than a chain of pointer additions.
__device__ __forceinline__ const Vector* get_vector(const void* array, int index) {
  return static_cast<const Vector*>(array) + index;
}

__device__ __forceinline__ Vector round_to_vector(const float (&values)[8]) {
  Vector vector;
#pragma unroll
  for (int i = 0; i < 4; ++i) vector.words[i] = cvt_f16x2_f32(values[2 * i], values[2 * i + 1]);
  return vector;
}

// A block's part of a product: each warpgroup of four warps computes SLABS slabs of 64 x N, from
// K terms in each of STAGES stages. The order of additions is the same for every tile.
template <int WARPGROUPS, int TILE_SLABS, int TILE_N, int TILE_K, int TILE_STAGES, bool USE_WGMMA>
struct GemmTile {
  static constexpr int SLABS = TILE_SLABS, M = 64 * WARPGROUPS * SLABS, N = TILE_N, K = TILE_K;
  static constexpr int STAGES = TILE_STAGES, THREADS = 128 * WARPGROUPS;
  static constexpr bool WGMMA = USE_WGMMA;
  // Blocks on one SM hide each other's barriers and epilogues.
  static constexpr int MIN_BLOCKS = WGMMA && SLABS * N <= 128 ? 512 / THREADS : 1;
  using Accumulators = float[SLABS][N / 8][4];
};

// The shuffle shows the compiler that the value is the same for a whole warp.
__device__ __forceinline__ int get_warpgroup() { return __shfl_sync(~0u, threadIdx.x / 128, 0); }

// Where an operand's core matrices are in shared memory.
struct Operand {
  unsigned address;
  unsigned outer_stride;  // to the next eight rows of A, or columns of B
  unsigned k_stride;  // to the next eight terms

  __device__ unsigned long long get_descriptor() const {
    return static_cast<unsigned long long>(outer_stride) << 32 | (address + (k_stride << 16));
  }
};

template <bool TRANSPOSED>
__device__ __forceinline__ void load_fragments(unsigned (&fragments)[4], unsigned address) {
  if constexpr (TRANSPOSED) {
    ldmatrix_trans(fragments, 16 * address);
  } else {
    ldmatrix(fragments, 16 * address);
  }
}

__device__ __forceinline__ void mma(float (&c)[4], const unsigned (&a)[4], unsigned b0,
                                    unsigned b1) {
#if __CUDA_ARCH__ >= 800
  mma_m16n8k16(c, a, b0, b1);
#else
  mma_m16n8k8(c, a[0], a[1], b0);
  mma_m16n8k8(c, a[2], a[3], b1);
#endif
}

template <typename Tile, bool TRANSPOSED>
__device__ __forceinline__ void multiply_by_warps(typename Tile::Accumulators& accumulators,
                                                  Operand a, unsigned slab_stride, Operand b) {
  const int warp = threadIdx.x / 32 % 4, matrix = threadIdx.x / 8 % 4, row = threadIdx.x % 8;
  a.address += (2 * warp + matrix % 2) * a.outer_stride + matrix / 2 * a.k_stride + row;
  b.address += matrix / 2 * b.outer_stride + matrix % 2 * b.k_stride + row;
  unsigned a_fragments[Tile::SLABS][4];
#pragma unroll
  for (int slab = 0; slab < Tile::SLABS; ++slab)
    load_fragments<TRANSPOSED>(a_fragments[slab], a.address + slab * slab_stride);
#pragma unroll
  for (int j = 0; j < Tile::N / 8; j += 2) {
    unsigned b_fragments[4];
    load_fragments<TRANSPOSED>(b_fragments, b.address + j * b.outer_stride);
#pragma unroll
    for (int slab = 0; slab < Tile::SLABS; ++slab) {
      mma(accumulators[slab][j], a_fragments[slab], b_fragments[0], b_fragments[1]);
      mma(accumulators[slab][j + 1], a_fragments[slab], b_fragments[2], b_fragments[3]);
    }
  }
}

// accumulators[slab] += A[slab] B over 16 terms, where A[slab] is `slab_stride` after the previous.
// A core matrix's rows are rows of A and columns of B or, if TRANSPOSED, terms.
template <typename Tile, bool TRANSPOSED>
__device__ __forceinline__ void multiply_accumulate(typename Tile::Accumulators& accumulators,
                                                    Operand a, unsigned slab_stride, Operand b) {
  if constexpr (Tile::WGMMA) {
#pragma unroll
    for (int slab = 0; slab < Tile::SLABS; ++slab, a.address += slab_stride)
      wgmma<TRANSPOSED>(accumulators[slab], a.get_descriptor(), b.get_descriptor());
  } else {
    multiply_by_warps<Tile, TRANSPOSED>(accumulators, a, slab_stride, b);
  }
}

template <typename Tile, typename Function>
__device__ __forceinline__ void for_each_accumulator(typename Tile::Accumulators& accumulators,
                                                     Function function) {
#pragma unroll
  for (int i = 0; i < Tile::SLABS * Tile::N / 2; ++i)
    function(accumulators[i / (Tile::N / 2)][i / 4 % (Tile::N / 8)][i % 4]);
}

// The block's stages in shared memory, and the steps that pass through them.
struct Pipeline {
  Vector* stages;
  int stage_size;
  int step_count;  // at least 1
};

// Clears `accumulators`, and multiplies every step while later steps load. The callbacks are:
//   list_copies(step, copy)  calls copy(slot, offset in the stage, source, is_valid) for each of
//                            the thread's vectors. `slot` is a constant under SLOTS. An invalid
//                            vector is zeros. `copy` returns whether it read `source`.
//   prepare()                runs once, while the first copies are in flight
//   transform(step, stage)   may rewrite the vectors that the calling thread copied
//   multiply(address)        calls multiply_accumulate on the stage at that address
template <typename Tile, int SLOTS, typename ListCopies, typename Prepare, typename Transform,
          typename Multiply>
__device__ __forceinline__ void run_pipeline(typename Tile::Accumulators& accumulators,
                                             Pipeline pipeline, ListCopies list_copies,
                                             Prepare prepare, Transform transform,
                                             Multiply multiply) {
  __builtin_assume(pipeline.step_count > 0);
  const unsigned base = get_shared_address(pipeline.stages) / 16 % 0x4000;  // as a descriptor's
  const auto get_offset = [&](unsigned step) { return step % Tile::STAGES * pipeline.stage_size; };
  for_each_accumulator<Tile>(accumulators, [](float& value) { value = 0; });

#if __CUDA_ARCH__ < 800
  // Turing has no asynchronous copy, so the next step waits in registers during the products.
  Vector prefetched[SLOTS];
  const auto fetch = [&](int slot, int, const Vector* source, bool is_valid) {
    prefetched[slot] = is_valid ? *source : Vector{};
    return true;
  };
  list_copies(0, fetch);
  prepare();
#pragma unroll 1
  for (int step = 0; step < pipeline.step_count; ++step) {
    Vector* stage = pipeline.stages + get_offset(step);
    list_copies(step, [&](int slot, int offset, const Vector*, bool) {
      stage[offset] = prefetched[slot];
      return false;
    });
    transform(step, stage);
    __syncthreads();
    if (step + 1 < pipeline.step_count) list_copies(step + 1, fetch);
    multiply(base + get_offset(step));
  }
#else
  // With stages to spare, one step's wgmma is still running when the next step's is issued.
  constexpr int RUNNING = Tile::WGMMA && Tile::STAGES > 3, LOADING = Tile::STAGES - 1 - RUNNING;
  // A step past the end still commits a group, since waiting counts groups.
  const auto start_copies = [&](int step) {
    if (step < pipeline.step_count)
      list_copies(step, [&](int, int offset, const Vector* source, bool is_valid) {
        cp_async(16 * (base + get_offset(step) + offset), source, is_valid ? 16 : 0);
        return true;
      });
    cp_async_commit_group();
  };
#pragma unroll 1
  for (int step = 0; step < LOADING; ++step) start_copies(step);
  prepare();

  // After each barrier, all copies of this step have landed, and no warp still reads the stage
  // that is filled next.
  if constexpr (Tile::WGMMA) {
    for_each_accumulator<Tile>(accumulators, [](float& value) { fence_operand(value); });
#pragma unroll 1
    for (int step = 0; step < pipeline.step_count; ++step) {
      cp_async_wait_group<LOADING - 1>();
      transform(step, pipeline.stages + get_offset(step));
      fence_proxy_async();
      wgmma_wait_group<RUNNING>();
      __syncthreads();
      wgmma_fence();
      multiply(base + get_offset(step));
      wgmma_commit_group();
      start_copies(step + LOADING);
    }
    wgmma_wait_group<0>();
    for_each_accumulator<Tile>(accumulators, [](float& value) { fence_operand(value); });
  } else {
#pragma unroll 1
    for (int step = 0; step < pipeline.step_count; ++step) {
      cp_async_wait_group<LOADING - 1>();
      transform(step, pipeline.stages + get_offset(step));
      __syncthreads();
      start_copies(step + LOADING);
      multiply(base + get_offset(step));
    }
  }
#endif
}
