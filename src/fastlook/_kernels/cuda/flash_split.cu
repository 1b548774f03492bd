// Attention of one sequence's few dozen new rows on Hopper, as in the next turn of a chat.
//
// So few rows fill a block only together with every head that shares their keys: a "query" here is one head
// of one row. Tiles of keys are dealt out to blocks ("splits"), and a second kernel merges their parts.
// Sizes come from the step's tensors, so both kernels can be replayed from a graph.
// Constants, beside those of flash_tiles.cuh: HEADS, WINDOW (0 for none), MOST_SPLITS.
#include <flash_tiles.cuh>
#include <softmax_parts.cuh>

constexpr int GROUP_HEADS = HEADS / KV_HEADS, PAIRS = HEAD_DIM / 2;
static_assert(PARTS == 1);

// One query's result over one split's keys.
struct alignas(32) Partial {
  float2 values[PAIRS];
  float2 top_and_weight;
};
static_assert(sizeof(Partial) == PARTIAL_BYTES, "flash.py must mirror Partial");

// The step's description was complete before its first layer began, so it can be read before the wait.
struct Extent {
  int ahead, length = 0, first_key;  // the keys before the new rows, and with them

  INLINE Extent(const int* lengths, int all_rows) : ahead(max(lengths[0] - 1, 0)) {
#pragma unroll 1
    for (int row = threadIdx.x % 32; row < all_rows; row += 32) length = max(length, lengths[row]);
    length = across_lanes(length, Max());
    first_key = start_of_window(ahead, WINDOW);
  }
  INLINE int rows() const { return length - ahead; }
};

// `parts` is [splits][all_rows][HEADS].
// One block a multiprocessor: short of registers, CUDA 13.0 has compiled a wrong address into this loop.
extern "C" __global__ void __launch_bounds__(THREADS, 1) attend_splits(
    const Element* queries, int stride, int all_rows, const Element* cache, const int* lengths, const int* tables,
    const int* page_table, int table_stride, float scale_log2, Partial* parts) {
  DYNAMIC_SHARED(memory);
  Shared& shared = Shared::within(memory);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int kv_head = blockIdx.x, split = blockIdx.y, first_query = blockIdx.z * QUERIES, key_gap = gridDim.y * KEYS;
  signal_next_kernel();
  const int* pages = page_table + (Offset)tables[0] * table_stride;
  const Extent run(lengths, all_rows);
  const int first_key = run.first_key + split * KEYS, end_query = run.rows() * GROUP_HEADS;
  if (first_key >= run.length || first_query >= end_query) return wait_for_earlier_kernels();

  auto page_at = [&](int key) { return pages[min(key + 8 * warp, run.length - 1) / PAGE_SIZE]; };
  auto keys_in = [&](int page) { return cache + cache_offset(page, 0, kv_head, 8 * warp % PAGE_SIZE, KV_HEADS, HEAD_DIM); };
  auto fetch_keys = [&](int key, int page, int stage) {
    fetch(shared.keys[stage], keys_in(page), HEAD_DIM, run.length - key - 8 * warp);
    fetch(shared.values[stage], keys_in(page) + TO_VALUES, HEAD_DIM, run.length - key - 8 * warp);
    commit_copies();
  };
  const int first_page = page_at(first_key);
  int next_page = page_at(first_key + key_gap);
  wait_for_earlier_kernels();

  auto head_of = [&](unsigned query) { return kv_head * GROUP_HEADS + query % GROUP_HEADS; };
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int first = first_query + 64 * half + 8 * warp;
    fetch_rows(shared.queries[half], end_query - first, [&](int row, int feature, bool is_real) {
      return queries + (is_real ? (unsigned)(first + row) / GROUP_HEADS * stride + head_of(first + row) * HEAD_DIM + feature : 0);
    });
  }
  fetch_keys(first_key, first_page, 0);

  const int group_query = first_query + warp / 4 * 64, warp_query = first_query + warp * 16;
  Totals totals;
#pragma unroll 1
  for (int key = first_key, stage = 0; key < run.length; key += key_gap, stage ^= 1) {
    await_copies<0>();
    publish_copies();
    __syncthreads();
    if (key + key_gap < run.length) fetch_keys(key + key_gap, next_page, stage ^ 1);
    next_page = page_at(key + 2 * key_gap);
    if (group_query >= end_query) continue;

    Scores scores = {};
    score(scores, shared.queries[warp / 4], shared.keys[stage]);
    if (key + KEYS > run.ahead || (WINDOW && run.length - key > WINDOW))
      mask(scores, WINDOW, [&](int row) { return run.ahead + 1 - key + (warp_query + row) / GROUP_HEADS; });
    totals.add(scores, scale_log2, shared.values[stage]);
  }

#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int query = warp_query + lane / 4 + 8 * r;
    const float weight = totals.row_weight(r);
    if (query >= end_query) continue;
    Partial& to = parts[(split * all_rows + query / GROUP_HEADS) * HEADS + head_of(query)];
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 8; i++) to.values[4 * i + lane % 4] = {totals.sums[i][2 * r], totals.sums[i][2 * r + 1]};
    if (lane % 4 == 0) to.top_and_weight = {totals.top[r], weight};
  }
}

// A thread takes two features of one head of one row.
extern "C" __global__ void __launch_bounds__(THREADS) merge_splits(
    const Partial* parts, int splits, int all_rows, const int* lengths, unsigned* out) {
  const int item = blockIdx.x * THREADS + threadIdx.x;
  signal_next_kernel();
  const Extent run(lengths, all_rows);
  const int used = min(splits, ceil_div(run.length - run.first_key, KEYS));
  wait_for_earlier_kernels();
  if (item >= run.rows() * HEADS * PAIRS) return;

  Part found[MOST_SPLITS];
#pragma unroll
  for (int split = 0; split < MOST_SPLITS; split++) {
    const Partial& from = parts[split * all_rows * HEADS + item / PAIRS];
    const float2 top_and_weight = split < used ? from.top_and_weight : float2{LOWEST, 0};
    found[split] = {split < used ? from.values[item % PAIRS] : float2{0, 0}, top_and_weight.x, top_and_weight.y};
  }
  out[item] = merge(found).average();
}
