// Elementwise operations, casts and copies on strided float16 and float32 arrays of up to 4 axes.
//
// The operation and the element types are run-time arguments. Every thread takes the same branch,
// and the kernels are bound by memory, so one compiled instance serves them all at no cost.
// With VECTOR_SIZE 8, a thread moves 8 consecutive elements of the last axis, whose stride is 1
// (or 0, in an input). With 1, it moves SCALARS_PER_THREAD elements, THREADS apart.
#include "gelu.cuh"

constexpr int SCALARS_PER_THREAD = 4;
constexpr int MAX_COPIES = 8;

constexpr int COPY = 0;
constexpr int ADD = 1;
constexpr int SUBTRACT = 2;
constexpr int MULTIPLY = 3;
constexpr int DIVIDE = 4;
constexpr int NORMALIZE = 5;
constexpr int LEAKY_RELU = 6;
constexpr int LEAKY_RELU_BACKWARD = 7;
constexpr int TANH = 8;
constexpr int TANH_BACKWARD = 9;
constexpr int SIGMOID = 10;
constexpr int SIGMOID_BACKWARD = 11;
constexpr int EXP = 12;
constexpr int LOG = 13;
constexpr int POWER = 14;
constexpr int SILU = 15;
constexpr int SILU_BACKWARD = 16;
constexpr int MISH = 17;
constexpr int MISH_BACKWARD = 18;
constexpr int LOG_SIGMOID = 19;
constexpr int LOG_SIGMOID_BACKWARD = 20;
constexpr int GELU = 21;
constexpr int GELU_BACKWARD = 22;
constexpr int GELU_TANH = 23;
constexpr int GELU_TANH_BACKWARD = 24;

// An array of either type or, if both pointers are null, a scalar. Strides are in elements.
struct Operand {
  OPTIONAL Half* halves;
  OPTIONAL float* floats;
  float scalar;
  int stride0;
  int stride1;
  int stride2;
  int stride3;
};

// The shape that all operands share: its element count, and the sizes of its last three axes.
struct Extents {
  int count;
  FastDivmod size1;
  FastDivmod size2;
  FastDivmod size3;
};

__device__ __forceinline__ int get_offset(const Operand& operand, const Extents& extents,
                                          int index) {
  const Divmod axis3 = divmod(index, extents.size3), axis2 = divmod(axis3.quotient, extents.size2);
  const Divmod axis1 = divmod(axis2.quotient, extents.size1);
  return axis1.quotient * operand.stride0 + axis1.remainder * operand.stride1 +
         axis2.remainder * operand.stride2 + axis3.remainder * operand.stride3;
}

// Elements as they were loaded. Converting them apart keeps all operands' loads in flight at once.
struct RawVector {
  AlignedArray<unsigned, 4> low, high;
};

template <int VECTOR_SIZE>
__device__ __forceinline__ RawVector load_raw(const Operand& operand, int offset) {
  using Words = const AlignedArray<unsigned, 4>;
  RawVector raw = {{{__float_as_uint(operand.scalar)}}, {}};
  if (VECTOR_SIZE > 1 && operand.stride3) {
    if (operand.halves) raw.low = *reinterpret_cast<Words*>(operand.halves + offset);
    if (operand.floats) raw = *reinterpret_cast<const RawVector*>(operand.floats + offset);
  } else {
    if (operand.halves) raw.low[0] = operand.halves[offset].bits;
    if (operand.floats) raw.low[0] = __float_as_uint(operand.floats[offset]);
  }
  return raw;
}

template <int VECTOR_SIZE>
__device__ __forceinline__ void convert_raw(const Operand& operand, const RawVector& raw,
                                            float* values) {
#pragma unroll
  for (int k = 0; k < VECTOR_SIZE; ++k) {
    values[k] = operand.halves ? cvt_f32_f16(raw.low[k / 2] >> k % 2 * 16)
                               : __uint_as_float(k < 4 ? raw.low[k % 4] : raw.high[k % 4]);
    if (!operand.stride3) values[k] = values[0];
  }
}

template <int VECTOR_SIZE, typename T>
__device__ __forceinline__ void store_vector(T* destination, const float* values) {
  AlignedArray<T, VECTOR_SIZE> vector;
#pragma unroll
  for (int k = 0; k < VECTOR_SIZE; ++k) vector[k] = T(values[k]);
  *reinterpret_cast<AlignedArray<T, VECTOR_SIZE>*>(destination) = vector;
}

__device__ __forceinline__ float compute_silu_derivative(float x) {
  const float s = sigmoid(x);
  return s * (1 + x * (1 - s));
}

// tanh(softplus(x)), from s = sigmoid(x).
__device__ __forceinline__ float compute_mish_gate(float s) {
  const float numerator = s * (2 - s);
  return numerator / (2 - numerator);
}

__device__ __forceinline__ float compute_mish_derivative(float x) {
  const float s = sigmoid(x), gate = compute_mish_gate(s);
  return gate + x * s * (1 - gate * gate);
}

// a = operation(a, b, c). A gradient takes the output's gradient as `a`. Its `b` is the input for
// SiLU, Mish, LogSigmoid and GELU, and otherwise the output.
template <int N>
__device__ __forceinline__ void apply_operation(int operation, float (&a)[N], const float (&b)[N],
                                                const float (&c)[N]) {
  auto apply = [&](auto formula) {
#pragma unroll
    for (int k = 0; k < N; ++k) a[k] = formula(a[k], b[k], c[k]);
  };
#define FORMULA(expression) apply([](float a, float b, float c) { return expression; })
  switch (operation) {
    case COPY: return;
    case ADD: return FORMULA(a + b);
    case SUBTRACT: return FORMULA(a - b);
    case MULTIPLY: return FORMULA(a * b);
    case DIVIDE: return FORMULA(a / b);
    case NORMALIZE: return FORMULA((a - b) / c);
    case LEAKY_RELU: return FORMULA(a < 0 ? (b == 0 ? 0 : a * b) : a);  // 0 * -inf is NaN
    case LEAKY_RELU_BACKWARD: return FORMULA(b > 0 ? a : a * c);
    case TANH: return FORMULA(tanhf(a));
    case TANH_BACKWARD: return FORMULA(a * (1 - b * b));
    case SIGMOID: return FORMULA(sigmoid(a));
    case SIGMOID_BACKWARD: return FORMULA(a * b * (1 - b));
    case EXP: return FORMULA(expf(a));
    case LOG: return FORMULA(logf(a));
    case POWER: return FORMULA(powf(a, b));
    case SILU: return FORMULA(a * sigmoid(a));
    case SILU_BACKWARD: return FORMULA(a * compute_silu_derivative(b));
    case MISH: return FORMULA(a * compute_mish_gate(sigmoid(a)));
    case MISH_BACKWARD: return FORMULA(a * compute_mish_derivative(b));
    case LOG_SIGMOID: return FORMULA(fminf(a, 0.f) - log1pf(expf(-fabsf(a))));
    case LOG_SIGMOID_BACKWARD: return FORMULA(a * sigmoid(-b));
    case GELU: return FORMULA(a * compute_normal_cdf(a));
    case GELU_BACKWARD: return FORMULA(a * compute_gelu_derivative(b));
    case GELU_TANH: return FORMULA(a * compute_tanh_cdf(a));
    case GELU_TANH_BACKWARD: return FORMULA(a * compute_gelu_tanh_derivative(b));
  }
#undef FORMULA
}

// Compute this thread's elements of the tile numbered `tile`.
template <int VECTOR_SIZE>
__device__ __forceinline__ void map_tile(int operation, const Operand& y, const Operand& a,
                                         const Operand& b, const Operand& c, const Extents& extents,
                                         int tile) {
  constexpr int LOADS = VECTOR_SIZE == 1 ? SCALARS_PER_THREAD : 1, N = LOADS * VECTOR_SIZE;
  const int first = (tile * LOADS * THREADS + threadIdx.x) * VECTOR_SIZE;
  if (first >= extents.count) return;
  RawVector raw_a[LOADS], raw_b[LOADS], raw_c[LOADS];
  int y_offsets[LOADS];
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    const int index = min(first + i * THREADS, extents.count - 1);
    raw_a[i] = load_raw<VECTOR_SIZE>(a, get_offset(a, extents, index));
    raw_b[i] = load_raw<VECTOR_SIZE>(b, get_offset(b, extents, index));
    raw_c[i] = load_raw<VECTOR_SIZE>(c, get_offset(c, extents, index));
    y_offsets[i] = get_offset(y, extents, index);
  }
  float values[N], b_values[N], c_values[N];
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    convert_raw<VECTOR_SIZE>(a, raw_a[i], values + i);
    convert_raw<VECTOR_SIZE>(b, raw_b[i], b_values + i);
    convert_raw<VECTOR_SIZE>(c, raw_c[i], c_values + i);
  }
  apply_operation(operation, values, b_values, c_values);
#pragma unroll
  for (int i = 0; i < LOADS; ++i) {
    if (first + i * THREADS >= extents.count) return;
    if (y.halves) store_vector<VECTOR_SIZE>(y.halves + y_offsets[i], values + i);
    if (y.floats) store_vector<VECTOR_SIZE>(y.floats + y_offsets[i], values + i);
  }
}

// y = operation(a, b, c), computed in float32
template <int VECTOR_SIZE>
__global__ void map_elements(int operation, Operand y, Operand a, Operand b, Operand c,
                             Extents extents) {
  map_tile<VECTOR_SIZE>(operation, y, a, b, c, extents, blockIdx.x);
}

struct Copy {
  Operand destination;
  Operand source;
  Extents extents;
  int first_block;
};

struct CopyList {
  Copy items[MAX_COPIES];
  int count;
};

// Each destination = its source. A copy's blocks start at its `first_block`.
template <int VECTOR_SIZE>
__global__ void copy_arrays(CopyList copies) {
  int index = 0;
#pragma unroll
  for (int i = 1; i < MAX_COPIES; ++i)
    index += i < copies.count && copies.items[i].first_block <= int(blockIdx.x);
  const Copy copy = copies.items[index];
  map_tile<VECTOR_SIZE>(COPY, copy.destination, copy.source, {}, {}, copy.extents,
                        blockIdx.x - copy.first_block);
}
