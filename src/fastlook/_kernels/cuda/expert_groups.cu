// A grouped matmul. A block multiplies one job of routing.cu, which is up to JOB_ROWS pairs of one expert, by
// WARPS tiles of that expert's matrix. Jobs are mostly short, so rows are the tensor cores' 8-wide operand, and
// those that a job lacks are neither read nor multiplied. The result has a row for each pair.
//
// Constants, beside those of expert_tile.cuh: ACTIVATION; WARPS; STAGES (at least 2), of a step each.
#include <expert_tile.cuh>

constexpr int THREADS = 32 * WARPS, EIGHTS = JOB_ROWS / 8, BUFFERS = STAGES < STEPS ? STAGES : STEPS;

struct Shared {
  Stage weights[BUFFERS][WARPS];
  uint4 x[BUFFERS][JOB_ROWS][STEP_OCTETS];
  int pairs[JOB_ROWS];
};
static_assert(sizeof(Shared) == SHARED_BYTES && JOB_ROWS <= THREADS, "experts.py must mirror Shared");

// Two neighbouring rows are read at once, and must use different banks.
INLINE int place_of(int row, int octet) { return octet ^ row % 2 * (FORMAT == FP8 ? 1 : 4); }

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) expert_groups(
    const uint4* x, const Byte* routed, const Byte* shared_expert, const unsigned* routed_scales, const unsigned* shared_scales,
    unsigned* out, const Job* jobs, const int* order) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)memory;
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), quad = threadIdx.x % 32 / 4, nth = blockIdx.x * WARPS + warp;
  signal_next_kernel();
  wait_for_earlier_kernels();
  const Job job = jobs[blockIdx.y];
  const int rows = job.rows;
  if (!rows) return;

  const Tile tile({routed, shared_expert, routed_scales, shared_scales}, job.expert, min(nth, TILES - 1));
  auto fetch_weights = [&](int step) {
    if (step < STEPS) tile.fetch(shared.weights[step % STAGES][warp], step);
  };
  auto fetch_x = [&](int step) {
    if (step >= STEPS) return;
    const int octet = threadIdx.x % STEP_OCTETS;
#pragma unroll 1
    for (int row = threadIdx.x / STEP_OCTETS; row < rows; row += THREADS / STEP_OCTETS)
      fetch_octet(&shared.x[step % STAGES][row][place_of(row, octet)], x + (Offset)(shared.pairs[row] / (DOWN ? 1 : SLOTS)) * (K / 8), step, octet);
  };
  const int pair = order[job.first + min((int)threadIdx.x, rows - 1)];
#pragma unroll
  for (int step = 0; step < STAGES - 1; step++) fetch_weights(step);
  if (threadIdx.x < JOB_ROWS) shared.pairs[threadIdx.x] = pair;
  __syncthreads();
#pragma unroll
  for (int step = 0; step < STAGES - 1; step++) fetch_x(step), commit_copies();

  float sums[EIGHTS][4] = {};
#pragma unroll 1
  for (int step = 0; step < STEPS; step++) {
    await_copies<STAGES - 2>();
    __syncthreads();  // this step's copies have landed, and the last step's buffer is free
    fetch_weights(step + STAGES - 1), fetch_x(step + STAGES - 1), commit_copies();
    tile.multiply(sums, shared.weights[step % STAGES][warp], rows, [&](int eight, int octet) { return shared.x[step % STAGES][8 * eight + quad][place_of(quad, octet)]; });
  }

  if (nth >= TILES) return;
#pragma unroll
  for (int eight = 0; eight < EIGHTS; eight++) {
    if (8 * eight >= rows) break;
    const float (&sum)[4] = sums[eight];
    const int row = 8 * eight + quad;
    unsigned* to = out + ((Offset)shared.pairs[row] * TILES + nth) * (DOWN ? 8 : 4) + threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half <= DOWN; half++) {  // a lane has two rows of one feature, and stores two features of one row
      const unsigned two = transpose_matrix(DOWN ? make_pair(sum[2 * half], sum[2 * half + 1])
                                                 : make_pair(activated<ACTIVATION>(sum[0]) * sum[2], activated<ACTIVATION>(sum[1]) * sum[3]));
      if (row < rows) to[4 * half] = two;
    }
  }
}
