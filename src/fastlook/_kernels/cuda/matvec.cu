// A narrow 16-bit matrix times one row, or a few in turn. Takes the arguments of linear.cu.
//
// There is so little arithmetic that a block needs only PAIRS pairs of features, all of whose weights it
// loads into registers before it waits. Thousands of such blocks keep memory busy from one kernel to the next.
// Constants, beside those of epilogue.cuh: THREADS, PAIRS, NORM.
#include <epilogue.cuh>

constexpr int ROW_OCTETS = K / 8, THREAD_OCTETS = ceil_div(ROW_OCTETS, THREADS), WARPS = THREADS / 32;

extern "C" __global__ void __launch_bounds__(THREADS) matvec(
    const uint4* x, int rows, const uint4* weights, const unsigned* scales, const Element* bias, void* out,
    const uint4* norm_weight, float eps, float4*, const float2* table, const int* slots, Element* cache) {
  __shared__ float partial[WARPS][2 * PAIRS + 1];
  constexpr int BLOCKS = ceil_div(N, 16) * 8 / PAIRS;  // for each row
  const int row = blockIdx.x / BLOCKS, first_pair = blockIdx.x % BLOCKS * PAIRS;
  signal_next_kernel();
  auto octet_of = [](int i) { return i * THREADS + (int)threadIdx.x; };
  auto is_inside = [&](int i) { return ROW_OCTETS % THREADS == 0 || octet_of(i) < ROW_OCTETS; };

  uint4 held[2 * PAIRS][THREAD_OCTETS] = {};
#pragma unroll
  for (int f = 0; f < 2 * PAIRS; f++) {
    const unsigned feature = min(feature_of_pair(first_pair + f / 2) + f % 2 * PARTNER, N - 1u);
#pragma unroll
    for (int i = 0; i < THREAD_OCTETS; i++)
      if (is_inside(i)) held[f][i] = load_early(weights + (Offset)feature * ROW_OCTETS + octet_of(i));
  }
  wait_for_earlier_kernels();

  Output output;
  output.row = row, output.feature = feature_of_pair(first_pair + threadIdx.x);
  output.live = threadIdx.x < PAIRS && output.feature < N;
  output.has_partner = N % 16 == 0 || output.feature + PARTNER < N;
  if (output.live) output.load(nullptr, bias, (const Element*)out, table, slots);

  float sums[2 * PAIRS + 1] = {};  // the last is of x's squares: the norm's factor can wait for the result
#pragma unroll
  for (int i = 0; i < THREAD_OCTETS; i++) {
    if (!is_inside(i)) break;
    Eight values = Eight::of(x[row * ROW_OCTETS + octet_of(i)]);
    if (NORM) sums[2 * PAIRS] += values.sum_of_squares(), values = values.normalized(1, norm_weight[octet_of(i)]);
#pragma unroll
    for (int f = 0; f < 2 * PAIRS; f++) {
      const Eight row = Eight::of(held[f][i]);
#pragma unroll
      for (int j = 0; j < 8; j++) sums[f] += row.at[j] * values.at[j];
    }
  }
#pragma unroll
  for (int f = 0; f < 2 * PAIRS + NORM; f++) {
    const float sum = across_lanes(sums[f], Sum());
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32][f] = sum;
  }
  __syncthreads();
  if (!output.live) return;
  auto total = [&](int f) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) sum += partial[warp][f];
    return sum;
  };
  const float factor = NORM ? rsqrtf(total(2 * PAIRS) * (1.0f / K) + eps) : 1;
  output.store({total(2 * threadIdx.x) * factor, total(2 * threadIdx.x + 1) * factor}, out, cache);
}
