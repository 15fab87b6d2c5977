// cp.async and wgmma, and the rules that order them against each other.
//
// Each completes only when its thread waits for it. Until then a copy's destination and a wgmma's
// accumulators are NaN. wgmma reads shared memory through the async proxy, modeled here as a second
// view that gets a copied vector only when the thread that copied it calls fence_proxy_async.
#include <stdint.h>
#include <string.h>

#include <vector>

#include "runtime.h"

using emulator::require;
using emulator::resolve_shared;
using emulator::Wgmma;

namespace {

constexpr int MAX_VECTORS = 0x4000;
constexpr int MAX_COLUMNS = 256;

struct PendingCopy {
  unsigned destination;
  int byte_count, group;
  const void* source;
};

struct PendingWgmma {
  Wgmma wgmma;
  int group;
};

// The true values of the accumulators at `address`, while wgmmas are running on them.
struct Accumulators {
  float* address;
  int wgmma_count;
  float values[MAX_COLUMNS / 2];
};

struct ThreadState {
  std::vector<PendingCopy> copies;
  std::vector<unsigned> unfenced_addresses;  // filled since the thread's last proxy fence
  std::vector<PendingWgmma> wgmmas;
  std::vector<Accumulators> accumulators;
  int copy_group, wgmma_group;
  bool has_wgmma_fence;
};

ThreadState thread_states[1024];
float async_view[MAX_VECTORS][8];
bool is_visible[MAX_VECTORS];
int reader_counts[MAX_VECTORS];  // running wgmmas that read each vector

ThreadState& get_thread_state() { return thread_states[threadIdx.x]; }

Accumulators& find_accumulators(float* address) {
  std::vector<Accumulators>& all = get_thread_state().accumulators;
  for (Accumulators& accumulators : all)
    if (accumulators.address == address) return accumulators;
  return all.emplace_back(Accumulators{address});
}

// Returns the vector at `row` of an operand's core matrix (outer, k), as the PTX manual's matrix
// descriptor lays them out with no swizzle.
unsigned locate_vector(unsigned long long descriptor, int outer, int k, int row) {
  const unsigned start = descriptor & 0x3fff, leading_offset = descriptor >> 16 & 0x3fff;
  const unsigned stride_offset = descriptor >> 32 & 0x3fff;
  return start + outer * stride_offset + k * leading_offset + row;
}

// Calls `visit` on this thread's part of the operands' vectors. A warp covers all that it reads.
template <typename Visit>
void visit_operands(const Wgmma& wgmma, Visit visit) {
  const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  visit(locate_vector(wgmma.a, 2 * warp + lane / 16, lane / 8 % 2, lane % 8));
  for (int i = lane; i < 2 * wgmma.columns; i += 32)
    visit(locate_vector(wgmma.b, i / 16, i / 8 % 2, i % 8));
}

// Adds this thread's fragment of the product to `sums`. Like mma, it sums 16 terms in order.
template <bool TRANSPOSED>
void accumulate_fragment(const Wgmma& wgmma, float* sums) {
  using Float4 = float __attribute__((vector_size(16)));
  const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
  const auto load = [](unsigned long long descriptor, int outer, int row, int k) {
    const unsigned matrix = locate_vector(descriptor, outer, k / 8, 0);
    return TRANSPOSED ? async_view[matrix + k % 8][row] : async_view[matrix + row][k % 8];
  };
  Float4 a[16];
  for (int k = 0; k < 16; ++k) {
    const float upper = load(wgmma.a, 2 * warp, lane / 4, k);
    const float lower = load(wgmma.a, 2 * warp + 1, lane / 4, k);
    a[k] = Float4{upper, upper, lower, lower};
  }
  for (int outer = 0; outer < wgmma.columns / 8; ++outer) {
    Float4 product = {};
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k) {
      const float even = load(wgmma.b, outer, lane % 4 * 2, k);
      const float odd = load(wgmma.b, outer, lane % 4 * 2 + 1, k);
      product += a[k] * Float4{even, odd, even, odd};
    }
    for (int i = 0; i < 4; ++i) sums[4 * outer + i] += product[i];
  }
}

// Removes the operations whose group precedes `end_group`, and calls `finish` on each in order.
template <typename Operation, typename Finish>
void finish_groups(std::vector<Operation>& queue, int end_group, Finish finish) {
  auto end = queue.begin();
  for (; end != queue.end() && end->group < end_group; ++end) finish(*end);
  queue.erase(queue.begin(), end);
}

}  // namespace

unsigned get_shared_address(const void* pointer) {
  const uintptr_t offset = static_cast<const char*>(pointer) - emulator::dynamic_shared;
  require(offset <= emulator::dynamic_shared_bytes, "address outside shared memory");
  return emulator::SHARED_BASE + offset;
}

void emulator::reset_async_state(int thread_count) {
  if (!dynamic_shared_bytes) return;
  for (int i = 0; i < thread_count; ++i) {
    ThreadState& state = thread_states[i];
    state.copies.clear(), state.unfenced_addresses.clear();
    state.wgmmas.clear(), state.accumulators.clear();
    state.copy_group = state.wgmma_group = state.has_wgmma_fence = 0;
  }
  const int vector_count = (SHARED_BASE + dynamic_shared_bytes + 15) / 16;
  memset(is_visible, 0, vector_count * sizeof *is_visible);
  memset(reader_counts, 0, vector_count * sizeof *reader_counts);
}

void cp_async(unsigned to, const void* from, int bytes) {
  require(reinterpret_cast<uintptr_t>(from) % 16 == 0, "misaligned source of an asynchronous copy");
  memset(resolve_shared(to), 0xff, 16);  // a thread that still reads the old contents is in a race
  require(!reader_counts[to / 16], "a copy overwrites an operand of a running wgmma");
  is_visible[to / 16] = false;
  ThreadState& state = get_thread_state();
  state.copies.push_back({to, bytes, state.copy_group, from});
}

void cp_async_commit_group() { ++get_thread_state().copy_group; }

void emulator::finish_copies(int pending_groups) {
  ThreadState& state = get_thread_state();
  finish_groups(state.copies, state.copy_group - pending_groups, [&](const PendingCopy& copy) {
    memset(resolve_shared(copy.destination), 0, 16);
    memcpy(resolve_shared(copy.destination), copy.source, copy.byte_count);
    state.unfenced_addresses.push_back(copy.destination);
  });
}

void fence_proxy_async() {
  for (unsigned address : get_thread_state().unfenced_addresses) {
    const auto* halves = reinterpret_cast<const uint16_t*>(resolve_shared(address));
    for (int i = 0; i < 8; ++i) async_view[address / 16][i] = emulator::half_values[halves[i]];
    is_visible[address / 16] = true;
  }
  get_thread_state().unfenced_addresses.clear();
}

void wgmma_fence() { get_thread_state().has_wgmma_fence = true; }

void wgmma_commit_group() { ++get_thread_state().wgmma_group; }

void emulator::start_wgmma(const Wgmma& wgmma) {
  ThreadState& state = get_thread_state();
  require(blockDim.x % 128 == 0, "wgmma in a block that is not whole warpgroups");
  require(state.has_wgmma_fence, "wgmma with no wgmma.fence before it");
  require(!((wgmma.a | wgmma.b) & ~0x3fff'3fff'3fffull),
          "a descriptor with a swizzle or reserved bits");
  visit_operands(wgmma, [](unsigned vector) {
    resolve_shared(16 * vector);
    require(is_visible[vector], "wgmma reads an operand that no proxy fence has made visible");
    ++reader_counts[vector];
  });
  Accumulators& accumulators = find_accumulators(wgmma.accumulators);
  if (accumulators.wgmma_count++ == 0) {
    memcpy(accumulators.values, wgmma.accumulators, wgmma.columns / 2 * sizeof(float));
    memset(wgmma.accumulators, 0xff, wgmma.columns / 2 * sizeof(float));
  }
  if (wgmma.is_transposed) accumulate_fragment<true>(wgmma, accumulators.values);
  else accumulate_fragment<false>(wgmma, accumulators.values);
  state.wgmmas.push_back({wgmma, state.wgmma_group});
}

void emulator::finish_wgmmas(int pending_groups) {
  ThreadState& state = get_thread_state();
  finish_groups(state.wgmmas, state.wgmma_group - pending_groups, [](const PendingWgmma& pending) {
    const Wgmma& wgmma = pending.wgmma;
    visit_operands(wgmma, [](unsigned vector) { --reader_counts[vector]; });
    Accumulators& accumulators = find_accumulators(wgmma.accumulators);
    if (--accumulators.wgmma_count == 0)
      memcpy(wgmma.accumulators, accumulators.values, wgmma.columns / 2 * sizeof(float));
  });
}
