// What comes before a large product, one block to a row: a norm or a gate, and conversion to fp8.
// Constants: WIDTH (of the result), THREADS, SOURCE, ACTIVATION, TO_FP8.
#include <common.cuh>

enum { AS_IS, NORMALIZED, GATED, STANDARDIZED };
constexpr int OCTETS = WIDTH / 8, THREAD_OCTETS = ceil_div(OCTETS, THREADS);

extern "C" __global__ void __launch_bounds__(THREADS) rows(
    const uint4* x, int x_stride, const uint4* norm_weight, float eps, void* out, int out_stride, float* scales, const uint4* bias) {
  signal_next_kernel();
  wait_for_earlier_kernels();
  const Offset first = (Offset)blockIdx.x * (out_stride / 8);
  x += (Offset)blockIdx.x * (x_stride / 8);
  auto for_each = [](auto visit) {
#pragma unroll
    for (int i = 0; i < THREAD_OCTETS; i++)
      if (const int octet = i * THREADS + threadIdx.x; octet < OCTETS) visit(i, octet);
  };

  uint4 loaded[THREAD_OCTETS], factors[THREAD_OCTETS];
  for_each([&](int i, int octet) {
    loaded[i] = x[octet];
    if (SOURCE != AS_IS) factors[i] = SOURCE == GATED ? x[OCTETS + octet] : norm_weight[octet];
  });
  if (SOURCE == GATED)
    for_each([&](int i, int) {
      Eight gate = Eight::of(loaded[i]), up = Eight::of(factors[i]);
#pragma unroll
      for (int j = 0; j < 8; j++) up.at[j] *= activated<ACTIVATION>(gate.at[j]);
      loaded[i] = up.packed();
    });
  if (SOURCE == NORMALIZED) {
    float squares = 0;
    for_each([&](int i, int) { squares += Eight::of(loaded[i]).sum_of_squares(); });
    const float factor = rsqrtf(across_block(squares, Sum(), 0.0f) / WIDTH + eps);
    for_each([&](int i, int) { loaded[i] = Eight::of(loaded[i]).normalized(factor, factors[i]).packed(); });
  }
  if (SOURCE == STANDARDIZED) {
    auto mean_of = [&](auto term) {
      float sum = 0;
      for_each([&](int i, int) {
        const Eight values = Eight::of(loaded[i]);
#pragma unroll
        for (int j = 0; j < 8; j++) sum += term(values.at[j]);
      });
      return across_block(sum, Sum(), 0.0f) / WIDTH;
    };
    const float mean = mean_of([](float value) { return value; });
    const float factor = rsqrtf(mean_of([&](float value) { return (value - mean) * (value - mean); }) + eps);
    for_each([&](int i, int octet) {
      const Eight values = Eight::of(loaded[i]), weights = Eight::of(factors[i]);
      Eight result = Eight::of(bias[octet]);
#pragma unroll
      for (int j = 0; j < 8; j++) result.at[j] += (values.at[j] - mean) * factor * weights.at[j];
      loaded[i] = result.packed();
    });
  }

#if TO_FP8
  float largest = 1e-12f;
  for_each([&](int i, int) {
    const Eight values = Eight::of(loaded[i]);
#pragma unroll
    for (int j = 0; j < 8; j++) largest = fmaxf(largest, fabsf(values.at[j]));
  });
  const float scale = across_block(largest, Max(), 0.0f) / 448, inverse = 1 / scale;
  if (threadIdx.x == 0) scales[blockIdx.x] = scale;
  for_each([&](int i, int octet) {
    const Eight values = Eight::of(loaded[i]);
    auto two = [&](int j) { return make_fp8_pair(values.at[j] * inverse, values.at[j + 1] * inverse); };
    ((uint2*)out)[first + octet] = {two(0) | two(2) << 16, two(4) | two(6) << 16};
  });
#else
  for_each([&](int i, int octet) { ((uint4*)out)[first + octet] = loaded[i]; });
#endif
}
