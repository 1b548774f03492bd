// Attention of many rows on Hopper: causal over a sequence's pages (PAGED), or two-way within image tiles.
//
// A block is two warpgroups of 64 queries each, and walks the keys 64 at a time while the next 64 load.
// Two blocks share a multiprocessor, so one's softmax runs under the other's products.
// Constants: HEAD_DIM (a multiple of 8, up to 128), HEADS, KV_HEADS, PAGED, WINDOW (0 for none).
#include <common.cuh>
#include <hopper.cuh>

constexpr int THREADS = 256, KEYS = 64, SLICES = ceil_div(HEAD_DIM, 16), PANELS = ceil_div(HEAD_DIM, 64);
typedef uint4 Tile[PANELS][64][8];  // 64 rows, in panels of 64 features

struct Shared {
  Tile queries[2], keys[2], values[2];
};
static_assert(sizeof(Shared) + 1024 == SHARED_BYTES, "flash.py must mirror Shared");

INLINE unsigned offset_in_tile(int row, int feature) { return (feature / 64 * 64 + row) * 128 + feature % 64 * 2; }

// Each warp copies 8 rows, of which `from` is the first and `valid` are real. The others become zeros.
INLINE void fetch(Tile& to, const Element* from, int stride, int valid) {
  const int first_row = threadIdx.x / 32 * 8, piece = threadIdx.x % 8;
#pragma unroll
  for (int i = 0; i < 2 * PANELS; i++) {
    const int row = i % 2 * 4 + threadIdx.x % 32 / 8, feature = i / 2 * 64 + piece * 8;
    const bool is_real = row < valid && (HEAD_DIM % 64 == 0 || feature < HEAD_DIM);
    if (SLICES % 4 == 0 || feature < 16 * SLICES)
      copy_async(&to[i / 2][first_row + row][piece ^ row], from + (is_real || stride == HEAD_DIM ? row * stride + feature : 0), is_real);
  }
}

// The queries are the last `rows` of `length` keys. Without PAGED, blockIdx.z picks `rows` rows of all three.
extern "C" __global__ void __launch_bounds__(THREADS, 2) flash(
    const Element* queries, const Element* keys, const Element* values, int stride, const int* pages,
    int rows, int length, float scale_log2, Element* out) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)(memory + (-shared_address(memory) & 1023));
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32, head = blockIdx.x;
  const int first_query = (gridDim.y - 1 - blockIdx.y) * 128;  // the longest blocks start first
  const int ahead = length - rows, first_row = PAGED ? 0 : blockIdx.z * rows;
  const int first_key = WINDOW ? max(ahead + first_query + 1 - WINDOW, 0) / KEYS * KEYS : 0;
  const int end_key = PAGED ? min(ahead + first_query + 128, length) : length;
  signal_next_kernel();
  wait_for_earlier_kernels();

  auto row_of = [&](const Element* matrix, int row) { return matrix + (Offset)(first_row + min(row, rows - 1)) * stride + head * HEAD_DIM; };
  auto page_at = [&](int key) { return PAGED ? pages[min(key + 8 * warp, length - 1) / PAGE_SIZE] : 0; };
  auto fetch_keys = [&](int key, int page, int stage) {
    const int first = key + 8 * warp;
    const Element* cached = keys + cache_offset(page, 0, head / (HEADS / KV_HEADS), first % PAGE_SIZE, KV_HEADS, HEAD_DIM);
    fetch(shared.keys[stage], PAGED ? cached : row_of(keys, first), PAGED ? HEAD_DIM : stride, length - first);
    fetch(shared.values[stage], PAGED ? cached + KV_HEADS * PAGE_SIZE * HEAD_DIM : row_of(values, first), PAGED ? HEAD_DIM : stride, length - first);
    commit_copies();
  };
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int first = first_query + 64 * half + 8 * warp;
    fetch(shared.queries[half], row_of(queries, first), stride, rows - first);
  }
  fetch_keys(first_key, page_at(first_key), 0);
  int next_page = page_at(first_key + KEYS);

  // A lane holds two rows, lane / 4 and 8 further, and in each 8 columns the two from 2 * (lane % 4).
  const int group_query = first_query + warp / 4 * 64, warp_query = first_query + warp * 16;
  float sums[2 * SLICES][4] = {}, top[2] = {LOWEST, LOWEST}, weight[2] = {0, 0};
#pragma unroll 1
  for (int key = first_key, stage = 0; key < end_key; key += KEYS, stage ^= 1) {
    await_copies<0>();
    publish_copies();
    __syncthreads();
    if (key + KEYS < end_key) fetch_keys(key + KEYS, next_page, stage ^ 1);
    next_page = page_at(key + 2 * KEYS);
    if (group_query >= rows || (PAGED && key >= ahead + group_query + 64)) continue;

    float scores[KEYS / 8][4] = {};  // left unset, they would hold registers around the whole loop
    begin_products();
    const unsigned query_tile = shared_address(shared.queries[warp / 4]), key_tile = shared_address(shared.keys[stage]);
    product_of_rows<false>(scores, query_tile, key_tile);
#pragma unroll
    for (int i = 1; i < SLICES; i++)
      product_of_rows<true>(scores, query_tile + offset_in_tile(0, 16 * i), key_tile + offset_in_tile(0, 16 * i));
    finish_products();
    pin(scores);

    const int nearest = PAGED ? ahead + warp_query + 1 - key : length - key;  // keys of this tile that a row sees
    if (nearest < KEYS || (WINDOW && nearest + 15 > WINDOW))
#pragma unroll
      for (int i = 0; i < KEYS / 2; i++) {
        const int distance = nearest + (PAGED ? lane / 4 + i % 4 / 2 * 8 : 0) - (i / 4 * 8 + lane % 4 * 2 + i % 2);
        if (distance <= 0 || (WINDOW && distance > WINDOW)) scores[i / 4][i % 4] = __uint_as_float(0xff800000);
      }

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
      for (int i = 0; i < 4 * SLICES; i++) sums[i / 2][2 * r + i % 2] *= fade;
    }
    uint4 weights[KEYS / 16];
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) {
      const float *near = scores[2 * i], *far = scores[2 * i + 1];
      weights[i] = {make_pair(near[0], near[1]), make_pair(near[2], near[3]), make_pair(far[0], far[1]), make_pair(far[2], far[3])};
    }

    const unsigned value_tile = shared_address(shared.values[stage]);
    pin(sums);
    begin_products();
#pragma unroll
    for (int i = 0; i < KEYS / 16; i++) {
#pragma unroll
      for (int panel = 0; panel < SLICES / 4; panel++)
        product_from_registers<64>(sums + 8 * panel, weights[i], value_tile + offset_in_tile(16 * i, 64 * panel));
      if constexpr (SLICES % 4) product_from_registers<16>(sums + 2 * SLICES - 2, weights[i], value_tile + offset_in_tile(16 * i, 16 * SLICES - 16));
    }
    finish_products();
    pin(sums);
  }

#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int row = warp_query + lane / 4 + 8 * r;
    const float inverse = __fdividef(1, across_lanes<1, 4>(weight[r], Sum()));
    unsigned* to = (unsigned*)(out + ((Offset)(first_row + row) * HEADS + head) * HEAD_DIM) + lane % 4;
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 8; i++)
      if (row < rows) to[4 * i] = make_pair(sums[i][2 * r] * inverse, sums[i][2 * r + 1] * inverse);
  }
}
