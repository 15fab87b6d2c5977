// What a CUDA compiler provides, for a C++ compiler. It precedes each kernel's source.
#pragma once
#include "runtime.h"

// Parsing <math.h> would take longer than compiling most kernels.
extern "C" {
float expf(float), expm1f(float), logf(float), log1pf(float), powf(float, float), tanhf(float);
float sqrtf(float), fabsf(float), copysignf(float, float), floorf(float), rintf(float);
float erff(float), fmaf(float, float, float), fminf(float, float), fmaxf(float, float);
double sin(double), cos(double), exp(double), rint(double);
double fmin(double, double), fmax(double, double);
}
inline bool isnan(float value) { return __builtin_isnan(value); }
inline bool isfinite(float value) { return __builtin_isfinite(value); }

#define EMULATOR
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncthreads() emulator::synchronize_block(__LINE__)
#define __syncthreads_count(value) emulator::count_in_block(value, __LINE__)
#define __syncthreads_or(value) (__syncthreads_count(value) > 0)

#define __threadfence()  // one block runs at a time
#define __builtin_assume(condition) emulator::require(condition, "a false assumption")

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline float __fmul_rn(float a, float b) {
  const volatile float product = a * b;  // volatile, so that it is never contracted into an FMA
  return product;
}
#define sinpif(half_turns) float(sin(3.141592653589793 * (half_turns)))
#define cospif(half_turns) float(cos(3.141592653589793 * (half_turns)))
#define __expf expf
inline float rsqrtf(float value) { return 1 / sqrtf(value); }
inline float __fdividef(float a, float b) { return a * (1 / b); }

template <typename T>
T __ldg(const T* address) {
  return *address;
}

template <typename T>
T atomicAdd(T* address, T value) {
  const T previous = *address;
  *address += value;
  return previous;
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int source_lane) {
  struct Lane {
    T sent, received;
    int source;
  } lane{value, value, source_lane};
  emulator::require(mask == ~0u, "only shuffles of a whole warp are emulated");
  emulator::execute_in_warp(&lane, [](void* const* operands) {
    auto lanes = reinterpret_cast<Lane* const*>(operands);
    for (int i = 0; i < 32; ++i) lanes[i]->received = lanes[lanes[i]->source % 32]->sent;
  });
  return lane.received;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}

inline unsigned __ballot_sync(unsigned mask, bool predicate) {
  unsigned bits = unsigned(predicate) << threadIdx.x % 32;
  emulator::require(mask == ~0u, "only votes of a whole warp are emulated");
  emulator::execute_in_warp(&bits, [](void* const* operands) {
    unsigned ballot = 0;
    for (int i = 0; i < 32; ++i) ballot |= *static_cast<unsigned*>(operands[i]);
    for (int i = 0; i < 32; ++i) *static_cast<unsigned*>(operands[i]) = ballot;
  });
  return bits;
}

inline void __syncwarp() { __shfl_sync(~0u, 0, 0); }

// The instructions of kernels/ptx.cuh.

inline float cvt_f32_f16(unsigned short bits) { return emulator::half_values[bits]; }
unsigned short cvt_f16_f32(float value);
inline void prefetch_l2(const void* address) { *static_cast<const volatile char*>(address); }
inline void* get_dynamic_shared() { return emulator::dynamic_shared; }
inline unsigned cvt_f16x2_f32(float low, float high) {
  return cvt_f16_f32(low) | unsigned(cvt_f16_f32(high)) << 16;
}
unsigned get_shared_address(const void* pointer);
void ldmatrix(unsigned (&to)[4], unsigned address);
void ldmatrix_trans(unsigned (&to)[4], unsigned address);
void mma_m16n8k8(float (&c)[4], unsigned a0, unsigned a1, unsigned b);

#if __CUDA_ARCH__ >= 800
void mma_m16n8k16(float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1);
void cp_async(unsigned to, const void* from, int bytes);
void cp_async_commit_group();
template <int PENDING>
void cp_async_wait_group() {
  emulator::finish_copies(PENDING);
}
#endif

template <int TRANSPOSED, int FRAGMENTS>
void wgmma(float (&d)[FRAGMENTS][4], unsigned long long a, unsigned long long b) {
#if __CUDA_ARCH__ != 900
  static_assert(FRAGMENTS < 0, "only Hopper has wgmma");
#endif
  emulator::start_wgmma({&d[0][0], 8 * FRAGMENTS, a, b, TRANSPOSED});
}
void wgmma_fence();
void wgmma_commit_group();
template <int PENDING>
void wgmma_wait_group() {
  emulator::finish_wgmmas(PENDING);
}
void fence_proxy_async();
inline void fence_operand(float&) {}

namespace emulator {

// `__shared__ float name[8];` is rewritten as `auto& name = get_shared<float[8]>(...)`.
template <typename T>
T& get_shared(int declaration_index) {
  return *static_cast<T*>(get_shared_memory(declaration_index, sizeof(T)));
}

inline int count_in_block(bool value, int line) {
  static int count;  // one block runs at a time
  synchronize_block(line);
  count = 0;
  synchronize_block(line);
  count += value;
  synchronize_block(line);
  return count;
}

template <typename T>
struct Referent {
  using Type = T;
};
template <typename T>
struct Referent<const T&> : Referent<T> {};

// Calls a kernel with arguments that arrive as the driver's do: an array of addresses.
template <typename... Loaded>
void call(void (*kernel)(Loaded...), void* const* arguments) {
  struct Call {
    Call(void (*kernel)(Loaded...), const Loaded&... values) { kernel(values...); }
  };
  Call{kernel, *static_cast<typename Referent<Loaded>::Type*>(*arguments++)...};  // braces evaluate from left to right
}

// A GPU would run with wrong arguments and give undefined results. Here they are an error.
template <auto KERNEL, typename... Parameters>
const char* launch_checked(void (*)(Parameters...), const LaunchRequest& request) {
  const int sizes[] = {sizeof(Parameters)...};
  if (request.argument_count != sizeof...(Parameters)) return "wrong number of arguments";
  for (int i = 0; i < request.argument_count; ++i)
    if (request.argument_sizes[i] != sizes[i]) return "an argument has the wrong width";
  return launch([](void* const* arguments) { call(KERNEL, arguments); }, request);
}

}  // namespace emulator

#define EXPORT_KERNEL(symbol, ...)                                          \
  extern "C" const char* symbol(const emulator::LaunchRequest* request) {   \
    return emulator::launch_checked<&__VA_ARGS__>(&__VA_ARGS__, *request);  \
  }
