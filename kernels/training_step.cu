// The step counter, loss total and learning rate of an epoch. They are updated on the device, so
// that the host neither writes nor reads between steps.
#include "common.cuh"

// Ends step `*step_index`: adds its loss to the total, increments the index and sets the next
// step's learning rate. `lr_table` has an entry for the step after the last. `count` is 1.
__global__ void advance_step(int* step_index, const float* loss, float* total_loss,
                             const float* lr_table, float* lr, int count) {
  if (get_thread_index() >= count) return;
  const int step = *step_index;
  *total_loss += *loss;
  *lr = lr_table[step + 1];
  *step_index = step + 1;
}

// Sets `*flag` to 1 if any of `values` is infinite or NaN.
__global__ void flag_nonfinite(const float* values, int* flag, int count) {
  const int index = get_thread_index();
  if (index < count && !(fabsf(values[index]) < INFINITE)) *flag = 1;
}
