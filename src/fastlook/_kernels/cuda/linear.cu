// A few rows times a matrix, at the speed that the matrix can be read, with the work before and after fused.
//
// Blocks stay resident and take tiles of 16 output features in turn. Each warp streams its share of a tile
// through its own ring in shared memory, which is full before the kernel that makes `x` has finished.
// Weights are the tensor cores' 16-row operand, so 8 rows of `x` cost the same as one.
//
// Constants, beside those of weights.cuh: N; ROWS, the most rows of x; a block is WARPS_N tiles, each split
// over WARPS_K warps; STAGES, the ring's depth; PREFETCH, rounds of tiles asked into L2 at the start;
// STAGED, whether x is copied to shared memory; NORM (needs STAGED); BIAS; EPILOGUE; HEADS, KV_HEADS, HEAD_DIM.
#include <weights.cuh>

enum { STORE, ADD, GATE, ROTATE_AND_CACHE, LOGITS };

constexpr int WARPS = WARPS_N * WARPS_K, THREADS = 32 * WARPS;
constexpr int TILES = ceil_div(N, 16), WARP_STEPS = ceil_div(STEPS, WARPS_K), ROW_TILES = ceil_div(ROWS, 8);
// A tile is 8 features and the 8 that the epilogue combines them with, this far on.
constexpr int PARTNER = EPILOGUE == GATE ? N / 2 : EPILOGUE == ROTATE_AND_CACHE ? HEAD_DIM / 2 : 8;
constexpr int X_OCTETS = STEPS * STEP_COLUMNS / 8;

struct Stage {
  uint4 weights[16][8];  // odd rows have their segments swapped, against bank conflicts
#if FORMAT == 1 || FORMAT == 2
  unsigned scales[2][STEP_GROUPS][8];
#endif
};

struct Shared {
  Stage ring[WARPS][STAGES];
  float2 partial[WARPS][ROWS][8];
#if STAGED
  uint4 x[ROWS][X_OCTETS + 4];
  float squares[ROWS][32];
#endif
};
static_assert(sizeof(Shared) == SHARED_BYTES, "linear.py must mirror Shared");
static_assert(ROWS <= 4 * WARPS_K, "each output of a round needs a thread");

INLINE int first_feature(int tile) { return tile * 8 / PARTNER * 2 * PARTNER + tile * 8 % PARTNER; }

// Starts the copy of one step of one tile. Past the matrix's end, weights read as zero.
INLINE void fetch(Stage& stage, const Byte* weights, const unsigned* scales, int tile, int step) {
  const int lane = threadIdx.x % 32, first = first_feature(tile);
  if (tile < TILES && (STEPS % WARPS_K == 0 || step < STEPS)) {
    const int byte = step * 128 + lane % 8 * 16;
    const Byte* from = weights + (Offset)(first + lane / 8) * ROW_BYTES + byte;
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int down = i % 2 * 4 + i / 2 * PARTNER;
      const bool valid = (ROW_BYTES % 128 == 0 || byte < ROW_BYTES) && (N % 16 == 0 || first + lane / 8 + down < N);
      copy_async(&stage.weights[i * 4 + lane / 8][lane % 8 ^ lane / 8 % 2 * 4],
                 valid ? from + (Offset)down * ROW_BYTES : weights, valid);
    }
#if FORMAT == 1 || FORMAT == 2
    if (lane < 4 * STEP_GROUPS) {
      const int block = (first + lane / (2 * STEP_GROUPS) * PARTNER) / 8, group = GROUP ? step * STEP_GROUPS : 0;
      copy_async((uint4*)stage.scales + lane, scales + (block * GROUPS + group) * 8 + lane % (2 * STEP_GROUPS) * 4, true);
    }
#endif
  }
  commit_copies();
}

#if STAGED
constexpr int THREAD_OCTETS = ceil_div(X_OCTETS, THREADS);

INLINE void stage_x(Shared& shared, const uint4* x, int rows, const uint4 (&norm)[THREAD_OCTETS], float eps) {
  float squares[ROWS] = {};
#pragma unroll
  for (int row = 0; row < ROWS; row++)
#pragma unroll
    for (int i = 0; i < THREAD_OCTETS; i++) {
      const int octet = i * THREADS + threadIdx.x;
      if (octet < X_OCTETS) copy_async(&shared.x[row][octet], x + min(row, rows - 1) * (K / 8) + min(octet, K / 8 - 1), octet < K / 8);
    }
  commit_copies();
  await_copies<0>();
  if (NORM) {
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
#pragma unroll
      for (int i = 0; i < THREAD_OCTETS; i++)
        if (const int octet = i * THREADS + threadIdx.x; octet < K / 8) squares[row] += Eight::of(shared.x[row][octet]).sum_of_squares();
      squares[row] = across_lanes(squares[row], Sum());
      if (threadIdx.x % 32 == 0) shared.squares[row][threadIdx.x / 32] = squares[row];
    }
    __syncthreads();
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      float total = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; warp++) total += shared.squares[row][warp];
      const float factor = rsqrtf(total * (1.0f / K) + eps);
#pragma unroll
      for (int i = 0; i < THREAD_OCTETS; i++)
        if (const int octet = i * THREADS + threadIdx.x; octet < K / 8)
          shared.x[row][octet] = Eight::of(shared.x[row][octet]).normalized(factor, norm[i]).packed();
    }
  }
  __syncthreads();
}
#endif

// One step's weights, out of the ring and into registers.
struct Fragment {
  uint4 bytes[2][2];  // [segment][half of the tile]
  unsigned scales[2][STEP_GROUPS];

  INLINE explicit Fragment(const Stage& stage) {
    const int row = threadIdx.x % 32 / 4, quad_lane = threadIdx.x % 4;
#pragma unroll
    for (int half = 0; half < 2; half++) {
#pragma unroll
      for (int segment = 0; segment < 2; segment++)
        bytes[segment][half] = stage.weights[half * 8 + row][(segment ^ row % 2) * 4 + quad_lane];
#if FORMAT == 1 || FORMAT == 2
#pragma unroll
      for (int group = 0; group < STEP_GROUPS; group++) scales[half][group] = stage.scales[half][group][row];
#endif
    }
  }

  // sum(x * (code - zero) * scale) = scale * (sum(x * code) - zero * sum(x)), so codes enter the product raw.
  template <class LoadX>
  INLINE void multiply(float (&total)[ROW_TILES][4], LoadX load_x) const {
#pragma unroll
    for (int group = 0; group < STEP_GROUPS; group++) {
      float dot[ROW_TILES][4] = {}, x_sum[ROW_TILES][4] = {};
#pragma unroll
      for (int run = group * SPAN / 32; run < (group + 1) * SPAN / 32; run++) {
        const int segment = run / OCTETS, octet = run % OCTETS;
        uint4 a[2];
#pragma unroll
        for (int i = 0; i < 2; i++)
          a[i] = {decode(bytes[segment][0], octet, 2 * i), decode(bytes[segment][1], octet, 2 * i),
                  decode(bytes[segment][0], octet, 2 * i + 1), decode(bytes[segment][1], octet, 2 * i + 1)};
#pragma unroll
        for (int tile = 0; tile < ROW_TILES; tile++) {
          const uint4 b = load_x(tile, segment * SEGMENT_COLUMNS + octet_column(threadIdx.x % 4, octet));
#pragma unroll
          for (int i = 0; i < 2; i++) {
            mma(HAS_ZEROS ? dot[tile] : total[tile], a[i], word(b, 2 * i), word(b, 2 * i + 1));
            if (HAS_ZEROS) mma(x_sum[tile], {ONES, ONES, ONES, ONES}, word(b, 2 * i), word(b, 2 * i + 1));
          }
        }
      }
      if (HAS_ZEROS)
#pragma unroll
        for (int i = 0; i < 4; i++) {
          const float2 scale_zero = half_pair_to_floats(scales[i / 2][group]);
#pragma unroll
          for (int tile = 0; tile < ROW_TILES; tile++)
            total[tile][i] += scale_zero.x * (dot[tile][i] - (scale_zero.y + CODE_OFFSET) * x_sum[tile][i]);
        }
    }
  }
};

// A feature and its partner in one row. What finishing them needs is loaded before the product, not after.
struct Output {
  int row, feature;
  bool live, has_partner;
  float2 scale = {1, 1}, addend = {0, 0}, turn = {1, 0};
  int slot = 0;

  INLINE void load(const float* row_scales, const Element* bias, const Element* residual, const float2* table, const int* slots) {
    const int partner = has_partner ? feature + PARTNER : feature;
    if (FORMAT == FP8) scale = {row_scales[feature], row_scales[partner]};
    if (BIAS) addend = {to_float(bias[feature]), to_float(bias[partner])};
    if (EPILOGUE == ADD) addend.x += to_float(residual[row * N + feature]), addend.y += to_float(residual[row * N + partner]);
    if (EPILOGUE == ROTATE_AND_CACHE) {
      if (feature < (HEADS + KV_HEADS) * HEAD_DIM) turn = table[row * PARTNER + feature % HEAD_DIM];
      slot = slots[row];
    }
  }

  INLINE void store(float2 sum, void* out, Element* cache) const {
    const float a = sum.x * scale.x + addend.x, b = sum.y * scale.y + addend.y;
    if (EPILOGUE == GATE) {
      ((Element*)out)[row * PARTNER + feature] = to_element(a * sigmoid(a) * b);
    } else if (EPILOGUE == LOGITS) {
      float* to = (float*)out + (Offset)row * N + feature;
      to[0] = a;
      if (has_partner) to[PARTNER] = b;
    } else {
      const unsigned pair = EPILOGUE == ROTATE_AND_CACHE ? make_pair(a * turn.x - b * turn.y, b * turn.x + a * turn.y) : make_pair(a, b);
      Element* to = (Element*)out + row * N + feature;
      to[0] = pair;
      if (has_partner) to[PARTNER] = pair >> 16;
      if (const int head = feature / HEAD_DIM - HEADS; EPILOGUE == ROTATE_AND_CACHE && head >= 0) {
        to = cache + cache_offset(slot / PAGE_SIZE, 0, head, slot % PAGE_SIZE, KV_HEADS, HEAD_DIM) + feature % HEAD_DIM;
        to[0] = pair, to[PARTNER] = pair >> 16;
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) linear(
    const uint4* x, int rows, const Byte* weights, const unsigned* scales, const Element* bias, void* out,
    const uint4* norm_weight, float eps, const float2* table, const int* slots, Element* cache) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)memory;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, share = warp % WARPS_K;
  const int round_tiles = gridDim.x * WARPS_N, warp_tile = blockIdx.x * WARPS_N + warp / WARPS_K;
  auto fetch_turn = [&](int turn, int slot) {
    fetch(shared.ring[warp][slot], weights, scales, warp_tile + turn / WARP_STEPS * round_tiles, turn % WARP_STEPS * WARPS_K + share);
  };

  signal_next_kernel();
#pragma unroll
  for (int turn = 0; turn < STAGES; turn++) fetch_turn(turn, turn);
  if (const int tile = warp_tile + (STAGES / WARP_STEPS + lane / 2) * round_tiles; share == 0 && lane < 2 * PREFETCH && tile < N / 16)
    prefetch_to_l2(weights + (Offset)(first_feature(tile) + lane % 2 * PARTNER) * ROW_BYTES, 8 * ROW_BYTES);
#if STAGED
  uint4 norm[THREAD_OCTETS];
#pragma unroll
  for (int i = 0; i < THREAD_OCTETS; i++)
    if (NORM) norm[i] = norm_weight[min(i * THREADS + (int)threadIdx.x, K / 8 - 1)];
  wait_for_earlier_kernels();
  stage_x(shared, x, rows, norm, eps);
#else
  wait_for_earlier_kernels();
#endif

  int turn = 0, slot = 0;
  for (int first_tile = blockIdx.x * WARPS_N; first_tile < TILES; first_tile += round_tiles) {
    const int output_tile = threadIdx.x / (8 * ROWS);
    Output output;
    output.row = threadIdx.x / 8 % ROWS;
    output.feature = first_feature(first_tile + output_tile) + threadIdx.x % 8;
    output.live = output_tile < WARPS_N && first_tile + output_tile < TILES && output.row < rows && output.feature < N;
    output.has_partner = N % 16 == 0 || output.feature + PARTNER < N;
    if (output.live) output.load((const float*)scales, bias, (const Element*)out, table, slots);

    float total[ROW_TILES][4] = {};
#pragma unroll 1
    for (int step = share; step < WARP_STEPS * WARPS_K; step += WARPS_K) {
      await_copies<STAGES - 1>();
      __syncwarp();
      const Fragment fragment(shared.ring[warp][slot]);
      __syncwarp();
      fetch_turn(turn++ + STAGES, slot);
      slot = slot + 1 == STAGES ? 0 : slot + 1;
      if (STEPS % WARPS_K && step >= STEPS) break;
      fragment.multiply(total, [&](int tile, int column) {
        const int row = tile * 8 + lane / 4, octet = step * (STEP_COLUMNS / 8) + column / 8;
#if STAGED
        return shared.x[row % ROWS][octet];
#else
        return K % STEP_COLUMNS == 0 || octet < K / 8 ? x[min(row, rows - 1) * (K / 8) + octet] : uint4{};
#endif
      });
    }

    __syncthreads();  // the round before has read its partial sums
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; i++)
      if (const int row = i / 2 * 8 + lane % 4 * 2 + i % 2; row < ROWS)
        shared.partial[warp][row][lane / 4] = {total[i / 2][i % 2], total[i / 2][2 + i % 2]};
    __syncthreads();
    if (output.live) {
      float2 sum = {0, 0};
#pragma unroll
      for (int i = 0; i < WARPS_K; i++) {
        const float2 part = shared.partial[output_tile * WARPS_K + i][output.row][threadIdx.x % 8];
        sum.x += part.x, sum.y += part.y;
      }
      output.store(sum, out, cache);
    }
  }
}
