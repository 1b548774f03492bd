// flash.cu's commonest case, faster: heads of 128 features, with no window and no two-way rows.
// Constants: HEADS, KV_HEADS, HEAD_DIM, GROUPS (2).
#include <flash_turns.cuh>

// Three stages are enough when only the last group fetches, since by its turn all have left the turn before.
constexpr int STAGES = 3, PANEL_BYTES = KEYS * 128;

typedef uint4 Tile[2][KEYS][8];  // two panels of 64 features
struct Shared {
  Tile ring[STAGES][2], queries;  // a turn reads keys, then values
};
static_assert(sizeof(Shared) + 1024 == SHARED_BYTES && HEAD_DIM == 128 && GROUPS == 2, "flash.py must mirror Shared");

// A warp copies 16 rows, of which `valid` are real.
INLINE void fetch_rows(Tile& to, int first_row, const Element* from, int stride, int valid) {
  const unsigned half = threadIdx.x % 32 / 16, piece = threadIdx.x % 16;
  const Element* first = from + (half * stride + 8 * piece);
  auto place = [&](int row) { return &to[piece / 8][first_row + half][piece % 8 ^ half ^ row % 8] + 8 * row; };
  if (valid >= 16) {
#pragma unroll
    for (int row = 0; row < 16; row += 2) copy_async(place(row), first + row * stride, true);
  } else {
#pragma unroll 1
    for (int row = 0; row < 16; row += 2) copy_async(place(row), row + (int)half < valid ? first + row * stride : from, row + (int)half < valid);
  }
}

// The queries are the last `rows` of `length` keys.
extern "C" __global__ void __launch_bounds__(THREADS, 1) flash_causal(
    const Element* queries, const Element* cache, int stride, const int* pages, int rows, int length, float scale_log2, Element* out) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)(memory + (-shared_address(memory) & 1023));
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), group = warp / 4, head = blockIdx.x;
  const int first_query = (gridDim.y - 1 - blockIdx.y) * KEYS;  // the longest blocks start first
  const int warp_query = first_query + 16 * warp, tiles = ceil_div(min(length - rows + first_query + KEYS, length), KEYS);
  signal_next_kernel();
  wait_for_earlier_kernels();

  // Each warp of the last group takes two pages of a tile, and looks them up a turn early.
  auto place_of = [&](int tile, int nth) { return tile * KEYS + (warp % 4 * 2 + nth) * PAGE_SIZE; };
  auto look_up = [&](int tile, int nth) { return pages[(unsigned)min(place_of(tile, nth), length - 1) / PAGE_SIZE]; };
  int key_pages[2] = {look_up(0, 0), look_up(0, 1)}, value_pages[2] = {};
  fetch_rows(shared.queries, 16 * warp, queries + (Offset)min(warp_query, rows - 1) * stride + head * HEAD_DIM, stride, rows - warp_query);
  auto fetch = [&](unsigned turn) {
    if (group == 0) return;
#pragma unroll
    for (int nth = 0; nth < 2; nth++) {
#pragma unroll
      for (int which = 0; which < 2; which++)
        if (const unsigned tile = turn - which; tile < tiles) {
          const Element* from = cache + cache_offset((which ? value_pages : key_pages)[nth], which, head / (HEADS / KV_HEADS), 0, KV_HEADS, HEAD_DIM);
          fetch_rows(shared.ring[turn % STAGES][which], place_of(0, nth), from, HEAD_DIM, length - place_of(tile, nth));
        }
      value_pages[nth] = key_pages[nth], key_pages[nth] = look_up(turn + 1, nth);
    }
  };

  Turns turns;
  const unsigned ring = (shared_address(memory) + 1023) / 1024 * 1024, own = ring + sizeof(shared.ring) + 64 * 128 * group;
  auto stage_of = [&](unsigned turn) { return ring + turn % STAGES * (unsigned)sizeof(shared.ring[0]); };
  auto score = [&](unsigned turn) {
    product_of_rows<false, KEYS>(turns.scores, own, stage_of(turn));
#pragma unroll
    for (int i = 1; i < SLICES; i++) {
      const unsigned offset = i / 4 * PANEL_BYTES + i % 4 * 32;
      product_of_rows<true, KEYS>(turns.scores, own, stage_of(turn), offset, offset);
    }
  };
  auto weigh = [&](unsigned turn) {
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) product_from_registers<HEAD_DIM>(turns.sums, turns.weights[i], stage_of(turn), sizeof(Tile) + 16 * 128 * i, PANEL_BYTES);
  };
  turns.run(group, tiles, scale_log2, fetch, score, weigh, [&](int tile) { return length - rows + warp_query + 1 - tile * KEYS; }, 1);
  turns.store(out + ((Offset)first_query * HEADS + head) * HEAD_DIM, rows - first_query);
}
