// Two-way attention within image tiles on Hopper, for the narrow heads of vision towers.
// Constants: HEADS, HEAD_DIM (16, 64, 72 or 80), GROUPS; STRIDE, from one row to the next.
#include <flash_turns.cuh>

constexpr int STAGES = 4, PIECES = HEAD_DIM / 8, EXTRA = HEAD_DIM > 64, PANEL_BYTES = KEYS * 128;

// What one turn reads: keys, then values. Rows have 64 features, and a third panel has the rest: the values' in
// pieces 0 and 1, the keys' in 2 and 3, and some queries' in 4 and 5.
typedef uint4 Stage[2 + EXTRA][KEYS][8];
struct Shared {
  Stage ring[STAGES];
  uint4 queries[64 * GROUPS][8];
};
static_assert(sizeof(Shared) + 1024 == SHARED_BYTES, "flash.py must mirror Shared");

// blockIdx.z picks `rows` rows of all three. A head's blocks run together, and share its keys in L2.
extern "C" __global__ void __launch_bounds__(THREADS, 1) flash_patches(
    const Element* queries, const Element* keys, const Element* values, int rows, float scale_log2, Element* out) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)(memory + (-shared_address(memory) & 1023));
  const int group = __shfl_sync(ALL_LANES, threadIdx.x / 128, 0), member = threadIdx.x % 128;
  const int head = blockIdx.y, first_query = blockIdx.x * 64 * GROUPS, tiles = ceil_div(rows, KEYS);
  const Offset start = (Offset)blockIdx.z * rows * STRIDE + head * HEAD_DIM;
  auto rests = [&](int row) { return shared.ring[row / KEYS][1 + EXTRA][row % KEYS]; };
  signal_next_kernel();
  if (SUMS_WEIGHTS)
    for (int i = threadIdx.x; i < STAGES * KEYS; i += THREADS) {
      const unsigned ones = make_pair(1, 1);
      rests(i)[1 ^ i % 8] = {ones, ones, ones, ones}, rests(i)[3 ^ i % 8] = {};
    }
  wait_for_earlier_kernels();

  for (int i = threadIdx.x; i < 64 * GROUPS * 2 * SLICES; i += THREADS) {
    const int row = i / (2 * SLICES), piece = i % (2 * SLICES);
    const bool is_real = first_query + row < rows && piece < PIECES;
    uint4* to = piece < 8 ? &shared.queries[row][piece ^ row % 8] : &rests(row)[piece - 4 ^ row % 8];
    copy_async(to, queries + start + (is_real ? (Offset)(first_query + row) * STRIDE + 8 * piece : 0), is_real);
  }
  // The first group fetches keys and the second values, at offsets that the compiler knows.
  const Element* source = (group ? values : keys) + start;
  auto fetch = [&](unsigned turn) {
    const unsigned tile = turn - group, own_row = member / 8;
    if (group > 1 || tile >= tiles) return;
    Stage& stage = shared.ring[turn % STAGES];
    const Element *from = source + (Offset)tile * (KEYS * STRIDE), *first = from + (own_row * STRIDE + member % 8 * 8);
    auto copy = [&](auto is_real) {
      auto one = [&](uint4* to, int row, const Element* at) { copy_async(to, is_real(row) ? at : source, is_real(row)); };
#pragma unroll
      for (int row = 0; row < KEYS; row += 16)
        if (PIECES >= 8 || member % 8 < PIECES) one(&stage[group][own_row][member % 8 ^ own_row % 8] + row * 8, own_row + row, first + row * STRIDE);
#pragma unroll
      for (int piece = 8; piece < PIECES; piece++) one(&stage[1 + EXTRA][member][piece - 6 - 2 * group ^ member % 8], member, from + (member * STRIDE + 8 * piece));
    };
    if (tile + 1 < tiles) copy([](int) { return true; });
    else copy([&](int row) { return tile * KEYS + row < rows; });
  };

  Turns turns;
  const unsigned ring = (shared_address(memory) + 1023) / 1024 * 1024, own = ring + sizeof(shared.ring) + 64 * 128 * group;
  auto stage_of = [&](unsigned turn) { return ring + turn % STAGES * (unsigned)sizeof(Stage); };
  const unsigned own_rest = stage_of(group / 2) + 2 * PANEL_BYTES + group % 2 * 64 * 128;
  auto score = [&](unsigned turn) {
    product_of_rows<false, KEYS>(turns.scores, own, stage_of(turn));
#pragma unroll
    for (int i = 1; i < SLICES; i++)
      product_of_rows<true, KEYS>(turns.scores, i < 4 ? own : own_rest, stage_of(turn), i < 4 ? 32 * i : 64, i < 4 ? 32 * i : 2 * PANEL_BYTES + 32);
  };
  auto weigh = [&](unsigned turn) {
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) product_from_registers<16 * SLICES>(turns.sums, turns.weights[i], stage_of(turn), PANEL_BYTES + 16 * 128 * i, PANEL_BYTES);
  };
  turns.run(group, tiles, scale_log2, fetch, score, weigh, [&](int tile) { return rows - tile * KEYS; }, 0);
  turns.store(out + (((Offset)blockIdx.z * rows + first_query) * HEADS + head) * HEAD_DIM, rows - first_query);
}
