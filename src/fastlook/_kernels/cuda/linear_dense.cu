// Up to 128 rows times a 16-bit matrix, on Hopper's warpgroup products, which read both from shared memory.
//
// Constants, beside those of epilogue.cuh and stage.cuh: ROWS, the most rows of x; STAGES, the ring's depth.
#include <hopper.cuh>
#include <wide_sums.cuh>

// A stage has PANELS steps, so that a warp reads long runs of WARP_ROWS rows at once.
constexpr int PANELS = 16 / WARPS, ROW_LANES = 8 * PANELS, WARP_ROWS = 32 / ROW_LANES;
constexpr int TURNS = ceil_div(PART_STEPS, PANELS);

struct Panel {
  uint4 weights[16 * WARPS][8], x[ROWS][8];
};
struct Shared {
  Panel ring[STAGES][PANELS];
};
static_assert(sizeof(Shared) + 1024 == SHARED_BYTES && WARPS_K == 1 && WARPS % 4 == 0, "wide_tiling.py must mirror Shared");

extern "C" __global__ void __launch_bounds__(THREADS, 1) linear_dense(
    const uint4* x, int rows, const uint4* weights, const unsigned* scales, const Element* bias, void* out,
    const uint4*, float, float4* mailboxes, const float2* table, const int* slots, Element* cache) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)(memory + (-shared_address(memory) & 1023));
  const unsigned warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const unsigned panel = lane % ROW_LANES / 8, piece = lane % 8, lane_row = lane / ROW_LANES;
  const unsigned end_octet = min(first_step() + PART_STEPS, (unsigned)STEPS) * 8;
  auto octet_at = [&](unsigned count) { return (first_step() + count % TURNS * PANELS) * 8 + lane % ROW_LANES; };
  auto is_inside = [&](unsigned octet) { return octet < end_octet && (K % 64 == 0 || octet < K / 8); };
  auto fetch_weights = [&](unsigned count) {
    const unsigned tile = tile_of(count / TURNS, warp), feature = feature_of_pair(tile * 8) + lane_row, octet = octet_at(count);
    if (tile >= TILES) return;
    const uint4* from = weights + (Offset)feature * (K / 8) + octet;
    const unsigned to = hidden_address(&shared.ring[count % STAGES][panel].weights[16 * warp + lane_row][piece ^ lane_row]);
#pragma unroll
    for (int row = 0; row < 16; row += WARP_ROWS) {
      const int down = row % 8 + row / 8 * PARTNER;
      const bool valid = is_inside(octet) && (N % 16 == 0 || feature + down < N);
      copy_once((to ^ row % 8 * 16) + 128 * row, valid ? from + (Offset)down * (K / 8) : weights, valid);
    }
  };
  auto fetch_x = [&](unsigned count) {
    const unsigned octet = octet_at(count);
    if (tile_of(count / TURNS, 0) >= TILES) return;
#pragma unroll
    for (int first = 0; first < ROWS; first += WARPS * WARP_ROWS)
      if (const unsigned row = first + warp * WARP_ROWS + lane_row; row < rows)
        copy_async(&shared.ring[count % STAGES][panel].x[row][piece ^ row % 8], is_inside(octet) ? x + row * (K / 8) + octet : x, is_inside(octet));
  };
  signal_next_kernel();
#pragma unroll 1
  for (int stage = 0; stage < STAGES - 1; stage++) {
    await_copies<0>();  // paced, as in ring.cuh
    fetch_weights(stage), commit_copies();
  }
  wait_for_earlier_kernels();
#pragma unroll
  for (int stage = 0; stage < STAGES - 1; stage++) fetch_x(stage), commit_copies();

#pragma unroll 1
  for (unsigned round = 0, count = 0; tile_of(round, 0) < TILES; round++) {
    float sums[EIGHTS][4] = {};
#pragma unroll 1
    for (unsigned turn = 0; turn < TURNS; turn++, count++) {
      await_copies<STAGES - 2>();
      publish_copies();
      __syncthreads();  // this stage is whole, and the one before is free
      const Panel& first = shared.ring[count % STAGES][0];
      const unsigned own = shared_address(first.weights[warp / 4 * 64]), all = shared_address(first.x);
      pin(sums);
      begin_products();
#pragma unroll
      for (int i = 0; i < 4 * PANELS; i++) {
        const unsigned offset = i / 4 * sizeof(Panel) + i % 4 * 32;
        product_of_rows<true, ROWS>(sums, own, all, offset, offset);
      }
      commit_products();
      fetch_weights(count + STAGES - 1), fetch_x(count + STAGES - 1), commit_copies();
      await_products();
      pin(sums);
    }
    finish_tile(tile_of(round, warp), sums, 1, rows, {scales, bias, out, mailboxes, table, slots, cache});
  }
}
