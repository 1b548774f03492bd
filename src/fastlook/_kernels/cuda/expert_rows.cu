// The experts of a few rows, in two launches that each find the routing for themselves from the logits.
//
// Gate and up: a block takes one tile of one slot, and its warps every WARPS-th step. It signals only after its
// wait, so the logits are complete by the time that the second launch starts, which can then load early.
// Down: a block takes one tile of every slot, a warp for each, and adds their weighted sum to the residual.
// Rows are the grid's first dimension, so that they find an expert that they share in L2.
//
// Constants, beside those of expert_tile.cuh: ACTIVATION; WARPS; STAGES, the depth of each warp's ring.
#include <expert_tile.cuh>

constexpr int STRIDE = DOWN ? 1 : WARPS, TURNS = ceil_div(STEPS, STRIDE);

struct Shared {
  Stage rings[WARPS][STAGES];
  uint4 x[WARPS][TURNS][STEP_OCTETS];
  float2 partial[WARPS][8];
  Choice choices[32];
};
static_assert(sizeof(Shared) == SHARED_BYTES && (!DOWN || WARPS == SLOTS), "experts.py must mirror Shared");

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS_PER_SM) expert_rows(
    const uint4* x, const Byte* routed, const Byte* shared_expert, const unsigned* routed_scales, const unsigned* shared_scales,
    Element* out, const float* logits, const float* expert_scales, const Element* apart, const Element* residual) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)memory;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int row = blockIdx.x, slot = DOWN ? warp : blockIdx.z, pair = row * SLOTS + slot;
  auto step_of = [&](int turn) { return turn * STRIDE + (DOWN ? 0 : warp); };
  auto exists = [&](int turn) { return turn < TURNS && (STEPS % STRIDE == 0 || step_of(turn) < STEPS); };
  auto wait_and_fetch_x = [&] {
    wait_for_earlier_kernels();
    if (!DOWN) signal_next_kernel();
#pragma unroll
    for (int first = 0; first < TURNS * STEP_OCTETS; first += 32)
      if (const int turn = (first + lane) / STEP_OCTETS, octet = lane % STEP_OCTETS; exists(turn))
        fetch_octet(&shared.x[warp][turn][octet], x + (DOWN ? pair : row) * (K / 8), step_of(turn), octet);
  };
  if (DOWN) signal_next_kernel();
  logits += row * LOGITS;

  const bool is_early = DOWN || slot == TOP;
  if (!is_early) wait_and_fetch_x();
  int expert = EXPERTS;
  if (DOWN || !is_early) {  // one warp chooses: thousands would queue for the logits' few cache lines
    if (warp == 0) shared.choices[lane] = choose<DOWN>(logits, expert_scales, DOWN ? TOP : slot + 1);
    __syncthreads();
    expert = shared.choices[slot].expert;
  }
  const Tile tile({routed, shared_expert, routed_scales, shared_scales}, expert, blockIdx.y);
#pragma unroll
  for (int turn = 0; turn < STAGES; turn++) {
    if (exists(turn)) tile.fetch(shared.rings[warp][turn], step_of(turn));
    commit_copies();
  }
  Element* const to = DOWN ? out + row * N + blockIdx.y * 16 + lane % 16 : out + pair * PARTNER + blockIdx.y * 8 + lane % 8;
  float total = 0;
  if (is_early) {
    wait_and_fetch_x();
    commit_copies();
    if (DOWN && warp == 0) {
      if (residual) total = to_float(residual[to - out]);
      if (SHARED == SHARED_APART) total += shared.choices[TOP].weight * to_float(apart[to - out]);
    }
    await_copies<0>();
  }

  float sums[1][4] = {};
#pragma unroll(FORMAT == DENSE ? 2 : 1)
  for (int turn = 0; turn < TURNS; turn++) {
    Stage& stage = shared.rings[warp][turn % STAGES];
    await_copies<STAGES - 1>();
    __syncwarp();
    if (exists(turn)) tile.multiply(sums, stage, 1, [&](int, int octet) { return shared.x[warp][turn][octet]; });
    __syncwarp();
    if (STAGES < TURNS && exists(turn + STAGES)) tile.fetch(stage, step_of(turn + STAGES));
    commit_copies();
  }

  const float weight = DOWN ? shared.choices[slot].weight : 1;
  if (lane % 4 == 0) shared.partial[warp][lane / 4] = {weight * sums[0][0], weight * sums[0][2]};
  __syncthreads();
  if (threadIdx.x >= (DOWN ? 16 : 8)) return;
  float2 sum = {0, 0};
#pragma unroll
  for (int i = 0; i < WARPS; i++) sum.x += shared.partial[i][lane % 8].x, sum.y += shared.partial[i][lane % 8].y;
  *to = to_element(DOWN ? total + (lane < 8 ? sum.x : sum.y) : activated<ACTIVATION>(sum.x) * sum.y);
}
