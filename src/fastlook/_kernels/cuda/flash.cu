// Causal attention of many rows over a sequence's pages, on Hopper.
//
// A block serves one head, and walks the keys while the next tile of them loads.
// Two blocks of narrow heads share a multiprocessor, so one's softmax runs under the other's products.
// Constants, beside those of flash_tiles.cuh: HEADS, WINDOW (0 for none);
// TWO_WAY, whether each row also sees as many later keys as `later` says.
#include <flash_tiles.cuh>

// The queries are the last `rows` of `length` keys.
extern "C" __global__ void __launch_bounds__(THREADS, HEAD_DIM <= 128 ? 2 : 1) flash(
    const Element* queries, const Element* cache, int stride, const int* pages,
    int rows, int length, float scale_log2, Element* out, const int* later) {
  DYNAMIC_SHARED(memory);
  Shared& shared = Shared::within(memory);
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  const int head = blockIdx.x / PARTS, first_feature = blockIdx.x % PARTS * VALUE_DIM;
  const int first_query = (gridDim.y - 1 - blockIdx.y) * QUERIES;  // the longest blocks start first
  const int ahead = length - rows;
  const int first_key = start_of_window(ahead + first_query, WINDOW);
  signal_next_kernel();
  wait_for_earlier_kernels();
  auto later_of = [&](int row) { return TWO_WAY ? later[min(row, rows - 1)] : 0; };
  auto end_of = [&](int row) { return min(ahead + row + 1 + later_of(row), length); };  // it never falls from row to row
  const int end_key = end_of(first_query + QUERIES - 1);

  auto page_at = [&](int key) { return pages[min(key + 8 * warp, length - 1) / PAGE_SIZE]; };
  auto fetch_keys = [&](int key, int page, int stage) {
    const int first = key + 8 * warp;
    const Element* cached = cache + cache_offset(page, 0, head / (HEADS / KV_HEADS), first % PAGE_SIZE, KV_HEADS, HEAD_DIM);
    fetch(shared.keys[stage], cached, HEAD_DIM, length - first);
    fetch(shared.values[stage], cached + TO_VALUES + first_feature, HEAD_DIM, length - first);
    commit_copies();
  };
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int first = first_query + 64 * half + 8 * warp;
    fetch(shared.queries[half], queries + (Offset)min(first, rows - 1) * stride + head * HEAD_DIM, stride, rows - first);
  }
  fetch_keys(first_key, page_at(first_key), 0);
  int next_page = page_at(first_key + KEYS);

  const int group_query = first_query + warp / 4 * 64, warp_query = first_query + warp * 16;
  const int group_end = end_of(group_query + 63), beyond[2] = {later_of(warp_query + lane / 4), later_of(warp_query + lane / 4 + 8)};
  Totals totals;
#pragma unroll 1
  for (int key = first_key, stage = 0; key < end_key; key += KEYS, stage ^= STAGES - 1) {
    if (STAGES == 1 && key > first_key) __syncthreads(), fetch_keys(key, next_page, 0);
    await_copies<0>();
    publish_copies();
    __syncthreads();
    if (STAGES == 2 && key + KEYS < end_key) fetch_keys(key + KEYS, next_page, stage ^ 1);
    next_page = page_at(key + STAGES * KEYS);
    if (group_query >= rows || key >= group_end) continue;

    Scores scores = {};  // left unset, they would hold registers around the whole loop
    score(scores, shared.queries[warp / 4], shared.keys[stage]);
    const int nearest = ahead + warp_query + 1 - key;
    if (nearest < KEYS || (WINDOW && nearest + 15 > WINDOW)) mask(scores, WINDOW, [&](int row) { return nearest + row; }, beyond);
    totals.add(scores, scale_log2, shared.values[stage]);
  }

#pragma unroll
  for (int r = 0; r < 2; r++) {
    const int row = warp_query + lane / 4 + 8 * r;
    const float inverse = __fdividef(1, totals.row_weight(r));
    unsigned* to = (unsigned*)(out + ((Offset)row * HEADS + head) * HEAD_DIM + first_feature) + lane % 4;
#pragma unroll
    for (int i = 0; i < VALUE_DIM / 8; i++)
      if (row < rows) to[4 * i] = make_pair(totals.sums[i][2 * r] * inverse, totals.sums[i][2 * r + 1] * inverse);
  }
}
