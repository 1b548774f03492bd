// A prompt's gate and up products with their activation, on Hopper, so that only the result is written.
//
// A cluster takes 256 rows of x and 128 features at a time, and its two blocks share the weights.
// Constants: WIDTH (of the result, a multiple of 128), K, ACTIVATION.
#include <box_tiles.cuh>

constexpr int STEPS = ceil_div(K, 64);

struct Operands {
  TensorMap x, weights;
};

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(32 * WARPS + 32, 1) linear_gated(
    int rows, Element* out, const __grid_constant__ Operands operands) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)(memory + (-shared_address(memory) & 1023));
  const unsigned warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  signal_next_kernel();
  if (threadIdx.x < STAGES) set_up(shared.filled[threadIdx.x], 1), set_up(shared.emptied[threadIdx.x], 2 * WARPS);
  sync_cluster();
  wait_for_earlier_kernels();

  // Clusters that run together take the same features, whose weights are then read from memory once.
  const unsigned bands = ceil_div(rows, 256);
  auto for_each_tile = [&](auto visit) {
#pragma unroll 1
    for (unsigned tile = blockIdx.x / 2; tile < bands * (WIDTH / 128); tile += gridDim.x / 2) visit(tile % bands * 256 + blockIdx.x % 2 * 128, tile / bands * 128);
  };
  unsigned count = 0;
  if (warp == WARPS) {
    if (lane == 0)
      for_each_tile([&](int first_row, int first_feature) {
#pragma unroll 1
        for (int step = 0; step < STEPS; step++, count++) {
          Stage& stage = shared.ring[count % STAGES];
          Barrier& filled = shared.filled[count % STAGES];
          await_opening(shared.emptied[count % STAGES], count / STAGES);
          arrive_and_expect(filled, sizeof(Stage));
          copy_box(stage.x, operands.x, first_row, 64 * step, filled);
          share_boxes(stage.weights, operands.weights, first_feature, WIDTH, 64 * step, filled);
        }
      });
  } else {
    const unsigned ring = (shared_address(memory) + 1023) / 1024 * 1024;
    auto give_back = [&] {
      if (lane < 2) arrive_in_block(shared.emptied[(count - 1) % STAGES], lane);
    };
    for_each_tile([&](int first_row, int first_feature) {
      float sums[32][4] = {};
      pin(sums);
#pragma unroll 1
      for (int step = 0; step < STEPS; step++, count++) {
        const unsigned stage = ring + count % STAGES * (unsigned)sizeof(Stage);
        await_opening(shared.filled[count % STAGES], count / STAGES + 1);
        start_step(sums, stage, warp);
        finish_products<1>();
        if (step) give_back();
      }
      await_products();
      pin(sums);
      give_back();

      write_rows(shared.results[warp], [&](int eight, int first) { return gated_pair(sums, eight, first); }, [&](int i, uint4 words) {
        if (const int row = first_row + 16 * warp + 2 * i + lane / 16; row < rows) ((uint4*)(out + (Offset)row * WIDTH + first_feature))[lane % 16] = words;
      });
    });
  }
  sync_cluster();  // or the other block might still signal one that is gone
}
