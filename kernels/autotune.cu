// For the autotuner: exact test operands, and a bitwise comparison of two tiles' results.
#include "random.cuh"

// values[i] is -1, 0 or 1, so that sums of products are exact in any order.
__global__ void fill_ternary(Half* values, int count) {
  const int index = get_thread_index();
  if (index < count) values[index] = Half(int(draw_bits(count, index) % 3) - 1);
}

// Sets *differs, which starts at 0, unless the arrays hold the same bits.
__global__ void compare_bits(const unsigned short* a, const unsigned short* b, int* differs,
                             int count) {
  const int index = get_thread_index();
  if (index < count && a[index] != b[index]) *differs = 1;
}
