// A few rows times a matrix, at the speed that the matrix can be read, with the work before and after fused.
//
// Each warp streams its share of the matrix (see stage.cuh) through a ring in shared memory, which is filled
// while the kernel that makes `x` is still running. Weights are the tensor cores' 16-row operand, so several
// rows of `x` cost little more than one.
//
// Constants, beside those of epilogue.cuh and stage.cuh: ROWS, the most rows of x; STAGES, the ring's depth;
// STAGED, whether x is copied to shared memory; NORM (needs STAGED); INTEGER, which product.
#include <mailboxes.cuh>
#include <ring.cuh>
#if INTEGER
#include <integer_matmul.cuh>
#else
#include <float_matmul.cuh>
#endif

struct Shared {
  Stage rings[WARPS][STAGES];
  Activations activations;
  float2 partial[WARPS][SPLITS == 1 ? ROWS : 1][8];
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "tiling.py must mirror Shared");
static_assert(SPLITS == 1 ? ROWS <= 4 * WARPS_K : STAGED && !NORM, "each output of a round needs a thread, and a norm whole rows");

constexpr int TILE_OUTPUTS = 8 * ROWS, SENDERS = SPLITS * WARPS_K;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) linear(
    const uint4* x, int rows, const Byte* weights, const unsigned* scales, const Element* bias, void* out,
    const uint4* norm_weight, float eps, float4* mailboxes, const float2* table, const int* slots, Element* cache) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)memory;
  const unsigned warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);  // tells the compiler that lanes agree
  const unsigned quad = threadIdx.x % 32 / 4;
  Reader reader = {shared.rings[warp], {weights, scales}, warp};
  signal_next_kernel();
#if STAGED
  uint4 norm[THREAD_OCTETS];
#pragma unroll
  for (int i = 0; i < THREAD_OCTETS; i++)
    if (NORM) norm[i] = load_early(norm_weight + min(i * THREADS + (int)threadIdx.x, K / 8 - 1));
  reader.fill();
  wait_for_earlier_kernels();
  shared.activations.stage(x, rows, norm, eps);
#else
  reader.fill();
  wait_for_earlier_kernels();
#endif
  Ahead ahead = shared.activations.look_ahead(warp % WARPS_K, x, rows);

#pragma unroll 1
  for (unsigned round = 0; tile_of(round, 0) < TILES; round++) {
    const unsigned nth = threadIdx.x / TILE_OUTPUTS, tile = tile_of(round, warp / WARPS_K);
    Output output = output_at(nth < WARPS_N ? tile_of(round, nth) : TILES, threadIdx.x % TILE_OUTPUTS, rows);
    if (SPLITS == 1 && output.live) output.load((const float*)scales, bias, (const Element*)out, table, slots);

    Totals totals;
#pragma unroll 1
    for (unsigned turn = 0; turn < WARP_STEPS; turn++) {
      const Fragment fragment = reader.take();
      reader.refill();
      if (const Place place = Place::of(warp, round, turn); place.has_columns() && (WARPS_N == 1 || tile < TILES))
        shared.activations.multiply(totals, fragment, ahead, place.step, x, rows);
    }

    if (SPLITS > 1) {
      float4* mailbox = mailboxes + (tile * SENDERS + blockIdx.x % SPLITS * WARPS_K + warp % WARPS_K) * TILE_OUTPUTS;
      totals.for_each_row([&](int row, float2 sums) {
        if (output_at(tile, row * 8 + quad, rows).live) post(mailbox + row * 8 + quad, {sums.x, sums.y, 0, 1});
      });
      continue;
    }
    __syncthreads();  // the round before has read its partial sums
    totals.for_each_row([&](int row, float2 sums) {
      if (row < ROWS) shared.partial[warp][row][quad] = sums;
    });
    __syncthreads();
    if (output.live) {
      float2 sum = {0, 0};
#pragma unroll
      for (int i = 0; i < WARPS_K; i++) {
        const float2 part = shared.partial[nth * WARPS_K + i][output.row][threadIdx.x % 8];
        sum.x += part.x, sum.y += part.y;
      }
      const float factor = shared.activations.late_factor(output.row, eps);
      output.store({sum.x * factor, sum.y * factor}, out, cache);
    }
  }

  if (SPLITS > 1)  // the team's blocks take its tiles in turn
#pragma unroll 1
    for (unsigned i = threadIdx.x;; i += THREADS) {
      const unsigned tile = tile_of(0, i / TILE_OUTPUTS * SPLITS + blockIdx.x % SPLITS);
      if (tile >= TILES) break;
      Output output = output_at(tile, i % TILE_OUTPUTS, rows);
      if (!output.live) continue;
      output.load((const float*)scales, bias, (const Element*)out, table, slots);
      const float4 sum = gather<SENDERS, TILE_OUTPUTS>(mailboxes + tile * SENDERS * TILE_OUTPUTS + i % TILE_OUTPUTS);
      output.store({sum.x, sum.y}, out, cache);
    }
}
