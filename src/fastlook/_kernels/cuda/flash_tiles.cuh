// The core of attention on Hopper: two warpgroups of 64 queries each walk tiles of 64 keys.
// Constants: HEAD_DIM (a multiple of 8 up to 128, or 256 or 512), KV_HEADS.
#pragma once
#include <common.cuh>
#include <hopper.cuh>

constexpr int THREADS = 256, QUERIES = 128, KEYS = 64, SLICES = ceil_div(HEAD_DIM, 16);
constexpr int TO_VALUES = KV_HEADS * PAGE_SIZE * HEAD_DIM;
// Registers hold the sums of 256 features. A wider head takes several blocks, with no room for a second stage.
constexpr int VALUE_DIM = HEAD_DIM < 256 ? HEAD_DIM : 256, VALUE_SLICES = ceil_div(VALUE_DIM, 16), PARTS = HEAD_DIM / VALUE_DIM;
constexpr int STAGES = PARTS == 1 ? 2 : 1;
typedef uint4 Panel[64][8];  // 64 rows of 64 features
typedef Panel Tile[ceil_div(HEAD_DIM, 64)];
typedef Panel ValueTile[ceil_div(VALUE_DIM, 64)];

struct Shared {
  Tile queries[2], keys[STAGES];
  ValueTile values[STAGES];
  INLINE static Shared& within(unsigned char* memory) { return *(Shared*)(memory + (-shared_address(memory) & 1023)); }
};
static_assert(sizeof(Shared) + 1024 == SHARED_BYTES, "flash.py must mirror Shared");

INLINE unsigned offset_in_tile(int row, int feature) { return (feature / 64 * 64 + row) * 128 + feature % 64 * 2; }

// Each warp copies 8 rows, of which `valid` are real. The others become zeros.
// `locate(row, feature, is_real)` must give an address that exists, even for what is not real.
template <int PANELS, class Locate>
INLINE void fetch_rows(Panel (&to)[PANELS], int valid, Locate locate) {
  const int first_row = threadIdx.x / 32 * 8, piece = threadIdx.x % 8;
#pragma unroll
  for (int i = 0; i < 2 * PANELS; i++) {
    const int row = i % 2 * 4 + threadIdx.x % 32 / 8, feature = i / 2 * 64 + piece * 8;
    const bool is_real = row < valid && (HEAD_DIM % 64 == 0 || feature < HEAD_DIM);
    if (SLICES % 4 == 0 || feature < 16 * SLICES) copy_async(&to[i / 2][first_row + row][piece ^ row], locate(row, feature, is_real), is_real);
  }
}

// The same for evenly spaced rows, of which `from` is the first.
template <int PANELS>
INLINE void fetch(Panel (&to)[PANELS], const Element* from, int stride, int valid) {
  fetch_rows(to, valid, [&](int row, int feature, bool is_real) { return from + (is_real || stride == HEAD_DIM ? row * stride + feature : 0); });
}

// The first key that a query needs, at the start of its page: earlier pages may have been freed.
INLINE int start_of_window(int query, int window) { return window ? max(query + 1 - window, 0) / PAGE_SIZE * PAGE_SIZE : 0; }

// A lane holds two rows, lane / 4 and 8 further, and in each 8 columns the two from 2 * (lane % 4).
typedef float Scores[KEYS / 8][4];

INLINE void score(Scores& scores, const Tile& queries, const Tile& keys) {
  begin_products();
  const unsigned query_tile = shared_address(queries), key_tile = shared_address(keys);
  product_of_rows<false>(scores, query_tile, key_tile);
#pragma unroll
  for (int i = 1; i < SLICES; i++)
    product_of_rows<true>(scores, query_tile + offset_in_tile(0, 16 * i), key_tile + offset_in_tile(0, 16 * i));
  finish_products();
  pin(scores);
}

// `seen(row)` counts the keys, from this tile's first, that one of the warp's 16 rows may look back on.
// The lane's two rows see `beyond` more.
template <class Seen>
INLINE void mask(Scores& scores, int window, Seen seen, const int (&beyond)[2] = {0, 0}) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < KEYS / 2; i++) {
    const int distance = seen(lane / 4 + i % 4 / 2 * 8) - (i / 4 * 8 + lane % 4 * 2 + i % 2);
    if (distance <= -beyond[i % 4 / 2] || (window && distance > window)) scores[i / 4][i % 4] = __uint_as_float(0xff800000);
  }
}

// A running softmax.
struct Totals {
  float sums[2 * VALUE_SLICES][4] = {}, top[2] = {LOWEST, LOWEST}, weight[2] = {0, 0};

  INLINE void add(Scores& scores, float scale_log2, const ValueTile& values) {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      float largest = LOWEST;
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) largest = fmaxf(largest, scores[i / 2][2 * r + i % 2]);
      const float new_top = fmaxf(top[r], across_lanes<1, 4>(largest, Max()) * scale_log2), fade = fast_exp2(top[r] - new_top);
      top[r] = new_top, weight[r] *= fade;
#pragma unroll
      for (int i = 0; i < KEYS / 4; i++) {
        float& score = scores[i / 2][2 * r + i % 2];
        weight[r] += score = fast_exp2(score * scale_log2 - new_top);
      }
#pragma unroll
      for (int i = 0; i < 4 * VALUE_SLICES; i++) sums[i / 2][2 * r + i % 2] *= fade;
    }
    uint4 weights[KEYS / 16];
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) {
      const float *near = scores[2 * i], *far = scores[2 * i + 1];
      weights[i] = {make_pair(near[0], near[1]), make_pair(near[2], near[3]), make_pair(far[0], far[1]), make_pair(far[2], far[3])};
    }

    const unsigned value_tile = shared_address(values);
    pin(sums);
    begin_products();
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) {
#pragma unroll
      for (int panel = 0; panel < VALUE_SLICES / 4; panel++)
        product_from_registers<64>(sums + 8 * panel, weights[i], value_tile + offset_in_tile(16 * i, 64 * panel));
      if constexpr (SLICES % 4) product_from_registers<16>(sums + 2 * SLICES - 2, weights[i], value_tile + offset_in_tile(16 * i, 16 * SLICES - 16));
    }
    finish_products();
    pin(sums);
  }

  INLINE float row_weight(int r) const { return across_lanes<1, 4>(weight[r], Sum()); }
};
