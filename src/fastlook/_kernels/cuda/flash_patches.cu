// Two-way attention within image tiles on Hopper, for the narrow heads of vision towers.
//
// With so few features a softmax takes about as long as its products, so each warpgroup computes one tile's
// while the tensor cores weigh the values of the tile before.
// Constants: HEADS, HEAD_DIM (16, 64, 72 or 80).
#include <common.cuh>
#include <hopper.cuh>

constexpr int GROUPS = 2, KEYS = 64;  // of 64 queries; two such blocks on a multiprocessor beat every larger one
constexpr int THREADS = 128 * GROUPS, STAGES = 3, PIECES = HEAD_DIM / 8, SLICES = ceil_div(HEAD_DIM, 16);
constexpr int EXTRA = HEAD_DIM > 64, COPIES = ceil_div(KEYS * PIECES, THREADS);

// Rows have 64 features. A third panel has the rest: the values' in pieces 0 and 1, and the keys' in 2 and 3.
struct Stage {
  uint4 keys[KEYS][8], values[KEYS][8], rests[EXTRA ? KEYS : 8][8];
};
struct Shared {
  Stage ring[STAGES];
  uint4 queries[1 + EXTRA][64 * GROUPS][8];
};
static_assert(sizeof(Shared) + 1024 == SHARED_BYTES, "flash.py must mirror Shared");

// blockIdx.z picks `rows` rows of all three. A head's blocks run together, and share its keys in L2.
extern "C" __global__ void __launch_bounds__(THREADS, 2) flash_patches(
    const Element* queries, const Element* keys, const Element* values, int stride, int rows, float scale_log2, Element* out) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)(memory + (-shared_address(memory) & 1023));
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int head = blockIdx.y, first_query = blockIdx.x * 64 * GROUPS, tiles = ceil_div(rows, KEYS);
  const Offset start = (Offset)blockIdx.z * rows * stride + head * HEAD_DIM;
  signal_next_kernel();
  if (PIECES % 2)
    for (int i = threadIdx.x; i < STAGES * KEYS; i += THREADS) shared.ring[i / KEYS].rests[i % KEYS][1 ^ i % 8] = shared.ring[i / KEYS].rests[i % KEYS][3 ^ i % 8] = {};
  wait_for_earlier_kernels();

  for (int i = threadIdx.x; i < 64 * GROUPS * 2 * SLICES; i += THREADS) {
    const int row = i / (2 * SLICES), piece = i % (2 * SLICES);
    const bool is_real = first_query + row < rows && piece < PIECES;
    copy_async(&shared.queries[piece / 8][row][piece % 8 ^ row % 8], queries + start + (is_real ? (Offset)(first_query + row) * stride + 8 * piece : 0), is_real);
  }
  auto fetch = [&](int tile, Stage& stage) {
    const Offset first = start + (Offset)tile * KEYS * stride;
#pragma unroll
    for (int n = 0; n < COPIES; n++) {
      const unsigned i = n * THREADS + threadIdx.x, row = i / PIECES, piece = i % PIECES;
      if (KEYS * PIECES % THREADS && row >= KEYS) break;
      const bool is_real = tile * KEYS + row < rows;
      const Offset from = first + (is_real ? row * stride + 8 * piece : 0);
      copy_async(piece < 8 ? &stage.keys[row][piece ^ row % 8] : &stage.rests[row][piece - 6 ^ row % 8], keys + from, is_real);
      copy_async(piece < 8 ? &stage.values[row][piece ^ row % 8] : &stage.rests[row][piece - 8 ^ row % 8], values + from, is_real);
    }
    commit_copies();
  };

  // A lane holds two rows, lane / 4 and 8 further, and in each 8 columns the two from 2 * (lane % 4).
  float scores[KEYS / 8][4] = {}, sums[2 * SLICES][4] = {}, top[2] = {LOWEST, LOWEST}, weight[2] = {0, 0}, fade[2];
  uint4 weights[KEYS / 16] = {};
  auto score = [&](int tile, int slot) {
    await_copies<0>();
    publish_copies();
    __syncthreads();
    const unsigned own = shared_address(shared.queries[0][warp / 4 * 64]), tile_keys = shared_address(shared.ring[slot].keys);
    pin(scores), pin(sums), pin(weights);
    begin_products();
    product_of_rows<false>(scores, own, tile_keys);
#pragma unroll
    for (int i = 1; i < SLICES; i++)
      product_of_rows<true>(scores, i < 4 ? own + 32 * i : own + sizeof(shared.queries[0]), tile_keys + (i < 4 ? 32 * i : 2 * KEYS * 128 + 32));
    commit_products();
  };
  auto weigh = [&](int slot) {
    const unsigned tile_values = shared_address(shared.ring[slot].values);
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) {
      product_from_registers<HEAD_DIM < 64 ? 16 : 64>(sums, weights[i], tile_values, 16 * 128 * i);
      if constexpr (EXTRA) product_from_registers<16>(sums + 8, weights[i], tile_values, (KEYS + 16 * i) * 128);
    }
    commit_products();
  };
  auto soften = [&](int tile) {
    pin(scores);
    if (const int seen = rows - tile * KEYS - lane % 4 * 2; tile == tiles - 1)
#pragma unroll
      for (int i = 0; i < KEYS / 2; i++)
        if (i / 4 * 8 + i % 2 >= seen) scores[i / 4][i % 4] = __uint_as_float(0xff800000);
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float largest = LOWEST;
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) largest = fmaxf(largest, scores[i / 2][2 * r + i % 2]);
      const float new_top = fmaxf(top[r], across_lanes<1, 4>(largest, Max()) * scale_log2);
      fade[r] = fast_exp2(top[r] - new_top), top[r] = new_top, weight[r] *= fade[r];
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) {
        float& score = scores[i / 2][2 * r + i % 2];
        weight[r] += score = fast_exp2(score * scale_log2 - new_top);
      }
    }
    pin(scores);
  };
  auto hand_over = [&] {  // once the tensor cores have let go of the sums and the weights
    await_products<0>();
    pin(sums), pin(weights);
#pragma unroll
    for (int i = 0; i < 8 * SLICES; i++) sums[i / 4][i % 4] *= fade[i % 4 / 2];
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) {
      const float *near = scores[2 * i], *far = scores[2 * i + 1];
      weights[i] = {make_pair(near[0], near[1]), make_pair(near[2], near[3]), make_pair(far[0], far[1]), make_pair(far[2], far[3])};
    }
  };

  fetch(0, shared.ring[0]);
  score(0, 0);
  if (tiles > 1) fetch(1, shared.ring[1]);
  await_products<0>();
  soften(0), hand_over();
  int slot = 0;
#pragma unroll 1
  for (int tile = 1; tile < tiles; tile++) {
    const int before = slot;
    slot = slot + 1 == STAGES ? 0 : slot + 1;
    score(tile, slot), weigh(before);
    if (tile + 1 < tiles) fetch(tile + 1, shared.ring[slot + 1 == STAGES ? 0 : slot + 1]);
    await_products<1>();
    soften(tile), hand_over();
  }
  pin(sums), pin(weights);
  begin_products();
  weigh(slot);
  await_products<0>();
  pin(sums);

#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int row = first_query + warp * 16 + lane / 4 + 8 * r;
    const float inverse = __fdividef(1, across_lanes<1, 4>(weight[r], Sum()));
    unsigned* to = (unsigned*)(out + (((Offset)blockIdx.z * rows + row) * HEADS + head) * HEAD_DIM) + lane % 4;
#pragma unroll
    for (int i = 0; i < PIECES; i++)
      if (row < rows) to[4 * i] = make_pair(sums[i][2 * r] * inverse, sums[i][2 * r + 1] * inverse);
  }
}
