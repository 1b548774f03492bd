// A few rows times a matrix, at the speed that the matrix can be read, with the work before and after fused.
//
// A block takes tiles of 16 output features in turn. Each warp streams its share of a tile
// through a ring in shared memory, which it fills while the kernel that makes `x` is still running.
// Weights are the tensor cores' 16-row operand, so several rows of `x` cost little more than one.
//
// Constants, beside those of epilogue.cuh: ROWS, the most rows of x; a block is WARPS_N tiles, each split
// over WARPS_K warps; STAGES, the ring's depth; STAGED, whether x is copied to shared memory; NORM (needs
// STAGED); INTEGER, which product to use.
#if INTEGER
#include <integer_product.cuh>
#else
#include <float_product.cuh>
#endif

struct Shared {
  Stage ring[WARPS][STAGES];
  float2 partial[WARPS][ROWS][8];
  Activations activations;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "tiling.py must mirror Shared");
static_assert(ROWS <= 4 * WARPS_K, "each output of a round needs a thread");

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) linear(
    const uint4* x, int rows, const Byte* weights, const unsigned* scales, const Element* bias, void* out,
    const uint4* norm_weight, float eps, const float2* table, const int* slots, Element* cache) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)memory;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that lanes agree
  const int lane = threadIdx.x % 32, share = warp % WARPS_K;
  Fetcher fetcher = {weights, scales, blockIdx.x + warp / WARPS_K * gridDim.x, (unsigned)share};

  signal_next_kernel();
  fetcher.enter_tile();
#pragma unroll
  for (int slot = 0; slot < STAGES; slot++) {
    await_copies<0>();  // asking for the whole ring at once would hold up the loads of the kernel before
    fetcher.fetch(shared.ring[warp][slot]);
  }
#if STAGED
  uint4 norm[THREAD_OCTETS];
#pragma unroll
  for (int i = 0; i < THREAD_OCTETS; i++)
    if (NORM) norm[i] = load_early(norm_weight + min(i * THREADS + (int)threadIdx.x, K / 8 - 1));
  wait_for_earlier_kernels();
  shared.activations.stage(x, rows, norm, eps);
#else
  wait_for_earlier_kernels();
#endif

  Ahead ahead = shared.activations.look_ahead(share, x, rows);
  int slot = 0;
  for (int first_tile = blockIdx.x; first_tile < TILES; first_tile += gridDim.x * WARPS_N) {
    const int output_tile = threadIdx.x / (8 * ROWS), tile = first_tile + output_tile * gridDim.x;
    Output output;
    output.row = threadIdx.x / 8 % ROWS;
    output.feature = feature_of_pair(tile * 8 + threadIdx.x % 8);
    output.live = output_tile < WARPS_N && tile < TILES && output.row < rows && output.feature < N;
    output.has_partner = N % 16 == 0 || output.feature + PARTNER < N;
    if (output.live) output.load((const float*)scales, bias, (const Element*)out, table, slots);

    Totals totals;
#pragma unroll 1
    for (int step = share; step < WARP_STEPS * WARPS_K; step += WARPS_K) {
      await_copies<STAGES - 1>();
      __syncwarp();
      const Fragment fragment(shared.ring[warp][slot]);
      __syncwarp();
      fetcher.fetch(shared.ring[warp][slot]);
      slot = slot + 1 == STAGES ? 0 : slot + 1;
      if ((STEPS % WARPS_K && step >= STEPS) || (WARPS_N > 1 && first_tile + warp / WARPS_K * gridDim.x >= TILES)) continue;
      shared.activations.multiply(totals, fragment, ahead, step, x, rows);
    }

    __syncthreads();  // the round before has read its partial sums
    totals.for_each_row([&](int row, float2 sums) {
      if (row < ROWS) shared.partial[warp][row][lane / 4] = sums;
    });
    __syncthreads();
    if (output.live) {
      float2 sum = {0, 0};
#pragma unroll
      for (int i = 0; i < WARPS_K; i++) {
        const float2 part = shared.partial[output_tile * WARPS_K + i][output.row][threadIdx.x % 8];
        sum.x += part.x, sum.y += part.y;
      }
      const float factor = shared.activations.late_factor(output.row, eps);
      output.store({sum.x * factor, sum.y * factor}, out, cache);
    }
  }
}
