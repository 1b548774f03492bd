// What each row's adapter adds to a product: up (down x), in two kernels.
//
// A block takes a tile of consecutive rows, and of those only the ones of one adapter at a time. Blocks along z
// share out the tile's adapters. Operands go from memory straight into the tensor cores' registers, which is
// right in any order of columns as long as both operands keep the same one.
//
// Constants: N, K; RANK (a multiple of 16); PARTS, the stored layers that the product fuses, and END_0 to END_2,
// where their features end; ROWS, of a tile (8 or 32); SPLITS; NORM; BIAS; IN_PLACE.
#include <common.cuh>

constexpr int WARPS = 8, THREADS = 32 * WARPS, RANKS = PARTS * RANK;
constexpr int RECORD = RANKS + 4;  // one row's sums over one split of the columns, then that of its squares

// The tile's adapters, from the highest number down. 0 stands for none.
struct Tile {
  int first_row, of_lane, adapter = 1 << 30;

  // The step's description was complete before its first layer began, so it can be read before the wait.
  INLINE Tile(const int* adapters, int rows) : first_row(blockIdx.y * ROWS) {
    const int lane = threadIdx.x % 32;
    of_lane = lane < ROWS && first_row + lane < rows ? adapters[first_row + lane] : -1;
    skip(blockIdx.z + 1);
  }
  INLINE void skip(int count) {
    for (int i = 0; i < count && adapter >= 0; i++) adapter = across_lanes(of_lane < adapter ? of_lane : -1, Max());
  }
  INLINE bool has(int row) const { return __shfl_sync(ALL_LANES, of_lane, row) == adapter; }
};

INLINE bool is_first_block() { return blockIdx.x + blockIdx.y + blockIdx.z == 0; }  // it keeps the chain whole

// A block makes 16 ranks from one split of the columns.
extern "C" __global__ void __launch_bounds__(THREADS) shrink(
    const uint4* x, int x_stride, int rows, const int* adapters, const uint4* downs, const uint4* norm_weight, float* records) {
  constexpr int OCTETS = K / 8, TURNS = ceil_div(OCTETS, 4 * WARPS * SPLITS), SPLIT_OCTETS = 4 * WARPS * TURNS;
  DYNAMIC_SHARED(memory);
  auto partial = (float(*)[ROWS][17])memory;
  const int warp = threadIdx.x / 32, quad = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
  const int split = blockIdx.x % SPLITS, first_rank = blockIdx.x / SPLITS * 16, first_octet = split * SPLIT_OCTETS;
  signal_next_kernel();
  Tile tile(adapters, rows);
  auto down_of = [&](int rank) { return downs + ((Offset)(tile.adapter - 1) * RANKS + first_rank + rank) * OCTETS; };
  if (tile.adapter > 0 && first_octet < OCTETS)
    for (int rank = warp; rank < 16; rank += WARPS) prefetch(down_of(rank) + first_octet, 16 * min(SPLIT_OCTETS, OCTETS - first_octet));
  if (tile.adapter > 0 || is_first_block()) wait_for_earlier_kernels();

  for (; tile.adapter > 0; tile.skip(gridDim.z)) {
    bool is_own[ROWS / 8];
#pragma unroll
    for (int t = 0; t < ROWS / 8; t++) is_own[t] = tile.has(8 * t + quad);
    float sums[ROWS / 8][4] = {}, squares[ROWS / 8] = {};
    constexpr int AT_ONCE = ROWS == 8 && TURNS > 2 ? 6 : 2;
#pragma unroll 1
    for (int turn = 0; turn < TURNS; turn += AT_ONCE) {
      uint4 low[AT_ONCE] = {}, high[AT_ONCE] = {}, gains[AT_ONCE] = {}, inputs[AT_ONCE][ROWS / 8] = {};
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++) {
        const int octet = first_octet + (warp * TURNS + turn + i) * 4 + quad_lane;
        if (turn + i >= TURNS || octet >= OCTETS) continue;
        low[i] = down_of(quad)[octet], high[i] = down_of(quad + 8)[octet];
        if (NORM) gains[i] = norm_weight[octet];
#pragma unroll
        for (int t = 0; t < ROWS / 8; t++)
          if (is_own[t]) inputs[i][t] = x[(Offset)(tile.first_row + 8 * t + quad) * (x_stride / 8) + octet];
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; i++)
#pragma unroll
        for (int t = 0; t < ROWS / 8; t++) {
          uint4 in = inputs[i][t];
          if (NORM) {  // the norm's factor can wait for the result, and a sixteenth keeps float16 in range
            const Eight values = Eight::of(in);
            squares[t] += values.sum_of_squares(), in = values.normalized(1.0f / 16, gains[i]).packed();
          }
          mma(sums[t], {low[i].x, high[i].x, low[i].y, high[i].y}, in.x, in.y);
          mma(sums[t], {low[i].z, high[i].z, low[i].w, high[i].w}, in.z, in.w);
        }
    }
#pragma unroll
    for (int t = 0; t < ROWS / 8; t++) {
#pragma unroll
      for (int i = 0; i < 4; i++) partial[warp][8 * t + 2 * quad_lane + i % 2][quad + i / 2 * 8] = sums[t][i];
      const float total = NORM ? across_lanes<1, 4>(squares[t], Sum()) : 0;
      if (quad_lane == 0) partial[warp][8 * t + quad][16] = total;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < ROWS / WARPS; i++) {
      const int row = i * WARPS + warp, lane = threadIdx.x % 32;
      if (!tile.has(row) || lane >= 16 + (first_rank == 0)) continue;
      float sum = 0;
#pragma unroll
      for (int w = 0; w < WARPS; w++) sum += partial[w][row][lane];
      records[((Offset)(tile.first_row + row) * SPLITS + split) * RECORD + (lane < 16 ? first_rank + lane : RANKS)] = sum;
    }
    __syncthreads();
  }
}

INLINE int part_of(int feature) { return (feature >= END_0) + (feature >= END_1) + (feature >= END_2); }

// The `count` that exist of eight features. Rows are aligned only if N is a multiple of 8.
INLINE uint4 load_eight(const Element* from, int count) {
  if (N % 8 == 0) return *(const uint4*)from;
  Eight values;
#pragma unroll
  for (int i = 0; i < 8; i++) values.at[i] = i < count ? to_float(from[i]) : 0;
  return values.packed();
}

INLINE void store_eight(Element* to, int count, const Eight& values) {
  if (N % 8 == 0) *(uint4*)to = values.packed();
#pragma unroll
  for (int i = 0; i < 8; i++)
    if (N % 8 && i < count) to[i] = to_element(values.at[i]);
}

// A warp makes CHUNKS times 32 features, of which a lane ends with eight in a row.
// Unless IN_PLACE, every row is written, with the bias: the product's own kernel then adds them in its place.
extern "C" __global__ void __launch_bounds__(THREADS, ROWS == 8 ? 4 : 2) expand(
    const float* records, float eps, int rows, const int* adapters, const uint2* ups, const Element* bias, Element* out) {
  constexpr int CHUNKS = ROWS == 8 ? 1 : 2, BLOCK_FEATURES = 32 * CHUNKS * WARPS, HALVES = ROWS / 8, PAIRS = ceil_div(HALVES, 2);
  DYNAMIC_SHARED(memory);
  auto shrunk = (uint2(*)[4])memory;  // by row, 16 ranks
  const int quad = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
  const int block_first = blockIdx.x * BLOCK_FEATURES, block_count = min(BLOCK_FEATURES, N - block_first);
  const int first = block_first + threadIdx.x / 32 * 32 * CHUNKS;
  signal_next_kernel();
  Tile tile(adapters, rows);
  auto up_of = [&](int feature) { return ups + ((Offset)(tile.adapter - 1) * N + feature) * (RANK / 4); };
  if (tile.adapter > 0 && first < N) prefetch(up_of(first), 2 * RANK * min(32 * CHUNKS, N - first));
  if (tile.adapter >= IN_PLACE || is_first_block()) wait_for_earlier_kernels();

  for (; tile.adapter >= IN_PLACE; tile.skip(gridDim.z)) {
    auto place = [&](int half, int feature) { return out + (Offset)(tile.first_row + 8 * half + quad) * N + feature; };
    bool is_own[HALVES];
    uint4 before[HALVES][CHUNKS] = {};
#pragma unroll
    for (int h = 0; h < HALVES; h++) {
      is_own[h] = tile.has(8 * h + quad);
#pragma unroll
      for (int c = 0; c < CHUNKS; c++)
        if (const int feature = first + 32 * c + 8 * quad_lane; (IN_PLACE || BIAS) && is_own[h] && feature < N)
          before[h][c] = load_eight(IN_PLACE ? place(h, feature) : bias + feature, N - feature);
    }
    const int staged_row = threadIdx.x / 4;
    const bool stages = tile.has(staged_row % ROWS) && staged_row < ROWS;

    float sums[PAIRS][CHUNKS][4][4] = {};
    const int end = tile.adapter ? (part_of(block_first + block_count - 1) + 1) * RANK : 0;
#pragma unroll 1
    for (int rank = part_of(block_first) * RANK; rank < end; rank += 16) {
      uint2 weights[CHUNKS][4] = {};
#pragma unroll
      for (int i = 0; i < 4 * CHUNKS; i++)
        if (const int feature = first + i / 4 * 32 + quad / 2 * 8 + i % 4 * 2 + quad % 2; feature < N && part_of(feature) == rank / RANK)
          weights[i / 4][i % 4] = up_of(feature)[rank % RANK / 4 + quad_lane];
      float4 sum = {};
      float squares = 0;
      if (stages)
#pragma unroll
        for (int split = 0; split < SPLITS; split++) {
          const float* record = records + ((Offset)(tile.first_row + staged_row) * SPLITS + split) * RECORD;
          const float4 part = ((const float4*)(record + rank))[quad_lane];
          sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
          if (NORM) squares += record[RANKS];
        }
      const float factor = NORM && stages ? 16 * rsqrtf(squares * (1.0f / K) + eps) : 1;
      __syncthreads();
      if (staged_row < ROWS) shrunk[staged_row][quad_lane] = {make_pair(sum.x * factor, sum.y * factor), make_pair(sum.z * factor, sum.w * factor)};
      __syncthreads();
#pragma unroll
      for (int p = 0; p < PAIRS; p++) {
        const uint2 low = shrunk[16 * p + quad][quad_lane], high = HALVES > 1 ? shrunk[16 * p + 8 + quad][quad_lane] : uint2{};
#pragma unroll
        for (int i = 0; i < 4 * CHUNKS; i++) mma(sums[p][i / 4][i % 4], {low.x, high.x, low.y, high.y}, weights[i / 4][i % 4].x, weights[i / 4][i % 4].y);
      }
    }
#pragma unroll
    for (int h = 0; h < HALVES; h++)
#pragma unroll
      for (int c = 0; c < CHUNKS; c++) {
        Eight values = Eight::of(before[h][c]);
#pragma unroll
        for (int i = 0; i < 8; i++) values.at[i] += sums[h / 2][c][i / 2][h % 2 * 2 + i % 2];
        if (const int feature = first + 32 * c + 8 * quad_lane; is_own[h] && feature < N) store_eight(place(h, feature), N - feature, values);
      }
  }
}
