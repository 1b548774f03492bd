// residual = (residual + norm(result)) * scale, one block to a row. With BRANCHES, the result is the sum of two,
// each after a norm of its own. Constants: WIDTH, THREADS.
#include <common.cuh>

constexpr int OCTETS = WIDTH / 8, THREAD_OCTETS = ceil_div(OCTETS, THREADS);

struct Row {
  uint4 octets[THREAD_OCTETS] = {};

  INLINE static Row of(const uint4* from) {
    Row row;
#pragma unroll
    for (int i = 0; i < THREAD_OCTETS; i++)
      if (const int octet = i * THREADS + threadIdx.x; octet < OCTETS) row.octets[i] = from[octet];
    return row;
  }

  INLINE Row plus_normed(const Row& other, const Row& weights, float eps, float scale = 1) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < THREAD_OCTETS; i++) squares += Eight::of(other.octets[i]).sum_of_squares();
    const float factor = rsqrtf(across_block(squares, Sum(), 0.0f) * (1.0f / WIDTH) + eps);
    Row row;
#pragma unroll
    for (int i = 0; i < THREAD_OCTETS; i++) {
      Eight sum = Eight::of(octets[i]);
      const Eight normed = Eight::of(other.octets[i]).normalized(factor, weights.octets[i]);
#pragma unroll
      for (int j = 0; j < 8; j++) sum.at[j] = (sum.at[j] + normed.at[j]) * scale;
      row.octets[i] = sum.packed();
    }
    return row;
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) add_normed(
    uint4* residual, const Element* scale, float eps, const uint4* norm, const uint4* first, const uint4* first_norm,
    const uint4* second, const uint4* second_norm) {
  signal_next_kernel();
  const Row weights = Row::of(norm), first_weights = BRANCHES ? Row::of(first_norm) : Row(), second_weights = BRANCHES ? Row::of(second_norm) : Row();
  const float factor = scale ? to_float(*scale) : 1;
  wait_for_earlier_kernels();
  const Offset start = (Offset)blockIdx.x * OCTETS;
  const Row held = Row::of(residual + start), other = BRANCHES ? Row::of(second + start) : Row();
  Row result = Row::of(first + start);
  if (BRANCHES) result = Row().plus_normed(result, first_weights, eps).plus_normed(other, second_weights, eps);
  result = held.plus_normed(result, weights, eps, factor);
#pragma unroll
  for (int i = 0; i < THREAD_OCTETS; i++)
    if (const int octet = i * THREADS + threadIdx.x; octet < OCTETS) residual[start + octet] = result.octets[i];
}
