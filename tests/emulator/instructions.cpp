// The synchronous instructions of kernels/ptx.cuh, lane by lane as the PTX manual lays them out.
#include <stdint.h>
#include <string.h>

#include "runtime.h"

float emulator::half_values[65536];

using emulator::require;

namespace {

// Converts the float16 in the low half of `bits`. It has no branch, so loops over it vectorize.
inline float widen_half(unsigned bits) {
  const unsigned sign = bits << 16 & 0x80000000, magnitude = bits << 13 & 0x0fffe000;
  const unsigned exponent = magnitude >> 23;
  // A subnormal is converted as if its exponent were 1, and the implicit 2^-14 is subtracted.
  const unsigned bias = exponent == 31 ? 224 : exponent == 0 ? 113 : 112;
  const float value = __builtin_bit_cast(float, magnitude + (bias << 23));
  const float implicit_one = __builtin_bit_cast(float, exponent == 0 ? 113 << 23 : 0);
  return __builtin_bit_cast(float, __builtin_bit_cast(unsigned, value - implicit_one) | sign);
}

__attribute__((constructor)) void tabulate_halves() {
  for (unsigned bits = 0; bits < 65536; ++bits) emulator::half_values[bits] = widen_half(bits);
}

// One 32-bit register in each lane of a warp.
using WarpRegister = unsigned[32];

// Loads four matrices from a row for each lane. The loops are interleavings, which vectorize.
void load_matrices(WarpRegister* registers, const char* const* rows, bool is_transposed) {
  uint16_t matrices[4][64];
  for (int lane = 0; lane < 32; ++lane) memcpy(&matrices[lane / 8][lane % 8 * 8], rows[lane], 16);
  // Three perfect shuffles transpose an 8 x 8 matrix.
  for (int i = 0; i < 3 * 4 && is_transposed; ++i) {
    uint16_t shuffled[64], (&matrix)[64] = matrices[i % 4];
#pragma GCC unroll 1
    for (int j = 0; j < 32; ++j) shuffled[2 * j] = matrix[j], shuffled[2 * j + 1] = matrix[32 + j];
    memcpy(matrix, shuffled, sizeof shuffled);
  }
  // Lane 4i + j gets columns 2j and 2j + 1 of row i of each matrix.
  memcpy(registers, matrices, sizeof matrices);
}

// Adds a product to each lane's four accumulators. The K terms of a sum are added in order.
template <int K>
void multiply_fragments(void* const* accumulators, const unsigned* const* mma_a,
                        const unsigned* const* mma_b) {
  using Row = float __attribute__((vector_size(32)));
  // Register r of a is rows 8 (r % 2) on, terms 8 (r / 2) on. Lane 4i + j has terms 2j and 2j + 1.
  float a[K / 4][2][32];
  for (int r = 0; r < K / 4; ++r)
    for (int lane = 0; lane < 32; ++lane) {
      a[r][0][lane] = widen_half(mma_a[r][lane]);
      a[r][1][lane] = widen_half(mma_a[r][lane] >> 16);
    }
  Row product[16] = {};
  for (int k = 0; k < K; k += 2) {
    unsigned pairs[8];
    for (int column = 0; column < 8; ++column) pairs[column] = mma_b[k / 8][4 * column + k / 2 % 4];
    for (int half = 0; half < 2; ++half) {
      float terms[8];
#pragma GCC unroll 1
      for (int column = 0; column < 8; ++column)
        terms[column] = widen_half(pairs[column] >> 16 * half);
      Row b;
      memcpy(&b, terms, sizeof b);
#pragma GCC unroll 16
      for (int row = 0; row < 16; ++row)
        product[row] += a[k / 8 * 2 + row / 8][half][row % 8 * 4 + k / 2 % 4] * b;
    }
  }
  using Float2 = float __attribute__((vector_size(8), aligned(4)));
  const Float2* results = reinterpret_cast<const Float2*>(product);
  for (int lane = 0; lane < 32; ++lane)
    for (int half = 0; half < 2; ++half)
      static_cast<Float2*>(accumulators[lane])[half] += results[32 * half + lane];
}

// The operands of one instruction outside a batch. A lane stores its own before it waits.
const char* ldmatrix_rows[32];
WarpRegister mma_registers[6];

template <bool TRANSPOSED>
void execute_ldmatrix(void* const* destinations) {
  WarpRegister registers[4];
  load_matrices(registers, ldmatrix_rows, TRANSPOSED);
  for (int lane = 0; lane < 32; ++lane)
    for (int i = 0; i < 4; ++i) static_cast<unsigned*>(destinations[lane])[i] = registers[i][lane];
}

template <int K>
void execute_mma(void* const* accumulators) {
  const unsigned* operands[6];
  for (int i = 0; i < 6; ++i) operands[i] = mma_registers[i];
  multiply_fragments<K>(accumulators, operands, operands + 4);
}

// In a batch, each lane only records its instructions, and the warp executes them all at the end.
// So ldmatrix gives a lane handles in place of values, and mma accepts nothing else.
constexpr unsigned MAX_LOADS = 128, MAX_PRODUCTS = 512;
constexpr unsigned FIRST_HANDLE = 0x7e007e00;  // two NaNs, for any other use of a handle

struct {
  bool is_open;
  unsigned load_count, product_count;  // of the running lane
  unsigned long long signature;        // a hash of the running lane's instructions
  struct {
    const char* rows[32];
    bool is_transposed;
  } loads[MAX_LOADS];
  struct {
    void* accumulators[32];
    unsigned handles[6];  // four of a, and two of b
    int term_count;
  } products[MAX_PRODUCTS];
} batch;

// Each operand is a lane's signature.
void execute_batch(void* const* signatures) {
  static WarpRegister registers[4 * MAX_LOADS];
  for (int lane = 0; lane < 32; ++lane)
    require(*static_cast<unsigned long long*>(signatures[lane]) == batch.signature,
            "only part of a warp reached a warp-wide instruction");
  for (unsigned i = 0; i < batch.load_count; ++i)
    load_matrices(registers + 4 * i, batch.loads[i].rows, batch.loads[i].is_transposed);
  for (unsigned i = 0; i < batch.product_count; ++i) {
    const auto& product = batch.products[i];
    const unsigned* operands[6];
    for (int j = 0; j < 6; ++j) {
      const unsigned index = product.handles[j] - FIRST_HANDLE;
      require(index < 4 * batch.load_count, "an mma operand that its batch did not load");
      operands[j] = registers[index];
    }
    const auto multiply = product.term_count == 8 ? multiply_fragments<8> : multiply_fragments<16>;
    multiply(product.accumulators, operands, operands + 4);
  }
}

template <bool TRANSPOSED>
inline void issue_ldmatrix(unsigned (&to)[4], unsigned address) {
  const char* const row = emulator::resolve_shared(address);
  if (!batch.is_open) {
    ldmatrix_rows[threadIdx.x % 32] = row;
    return emulator::execute_in_warp(to, execute_ldmatrix<TRANSPOSED>);
  }
  const unsigned index = batch.load_count++;
  require(index < MAX_LOADS, "more ldmatrix instructions in a batch than the emulator supports");
  batch.loads[index].rows[threadIdx.x % 32] = row;
  batch.loads[index].is_transposed = TRANSPOSED;
  batch.signature = 33 * batch.signature + 1 + TRANSPOSED;
  for (int i = 0; i < 4; ++i) to[i] = FIRST_HANDLE + 4 * index + i;
}

template <int K>
inline void issue_mma(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const int lane = threadIdx.x % 32;
  if (!batch.is_open) {
    for (int i = 0; i < 4; ++i) mma_registers[i][lane] = a[i];
    mma_registers[4][lane] = b0, mma_registers[5][lane] = b1;
    return emulator::execute_in_warp(c, execute_mma<K>);
  }
  const unsigned index = batch.product_count++;
  require(index < MAX_PRODUCTS, "more mma instructions in a batch than the emulator supports");
  auto& product = batch.products[index];
  product.accumulators[lane] = c;
  memcpy(product.handles, a, sizeof a);
  product.handles[4] = b0, product.handles[5] = b1, product.term_count = K;
  batch.signature = 33 * batch.signature + (1ull * a[0] << 32 | b0);
}

}  // namespace

unsigned short cvt_f16_f32(float value) {
  const int sign = __builtin_signbit(value) ? 0x8000 : 0;
  const float magnitude = __builtin_fabsf(value);
  if (__builtin_isnan(value)) return 0x7fff;
  if (magnitude >= 65520) return sign | 0x7c00;
  // Adding a power of two aligns float16's ULP with float32's, and so rounds to it. A count of
  // ULPs that rounds up to 2048 carries into the exponent.
  const int unbiased = int(__builtin_bit_cast(unsigned, magnitude) >> 23) - 127;
  const int exponent = unbiased < -14 ? -14 : unbiased;
  const unsigned addend = exponent + 13 + 127 << 23;
  const float sum = magnitude + __builtin_bit_cast(float, addend);
  return sign | (((exponent + 14) << 10) + __builtin_bit_cast(unsigned, sum) - addend);
}

void emulator::begin_batch() {
  batch.is_open = true;
  batch.signature = batch.load_count = batch.product_count = 0;
}

void emulator::end_batch() {
  discard_batch();
  unsigned long long signature = batch.signature;
  if (batch.load_count || batch.product_count) execute_in_warp(&signature, execute_batch);
}

void emulator::discard_batch() { batch.is_open = false; }

void ldmatrix(unsigned (&to)[4], unsigned address) { issue_ldmatrix<false>(to, address); }

void ldmatrix_trans(unsigned (&to)[4], unsigned address) { issue_ldmatrix<true>(to, address); }

void mma_m16n8k8(float (&c)[4], unsigned a0, unsigned a1, unsigned b) {
  issue_mma<8>(c, {a0, a1, a0, a1}, b, b);  // it reads only the first of each repetition
}

void mma_m16n8k16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  issue_mma<16>(c, a, b0, b1);
}
