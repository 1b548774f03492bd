// Attention of a few new rows over their sequences' pages.
//
// A block serves one KV head and up to 8 queries ("columns"): that head's query heads, for as many
// consecutive rows of one sequence as fit. Pages are dealt out to blocks ("splits") and then to warps.
// The last block to finish merges the parts, which saves a kernel. Keys are the tensor cores' 16-row operand.
//
// Constants: HEADS, KV_HEADS, HEAD_DIM, WARPS, MAX_SPLITS.
#include <common.cuh>

constexpr int THREADS = 32 * WARPS, SLICES = HEAD_DIM / 16, OCTETS = HEAD_DIM / 8;
constexpr int GROUP_HEADS = HEADS / KV_HEADS, BLOCK_HEADS = GROUP_HEADS < 8 ? GROUP_HEADS : 8;
constexpr int BLOCK_ROWS = 8 / BLOCK_HEADS, HEAD_BLOCKS = ceil_div(GROUP_HEADS, 8);
constexpr int PART_FLOATS = HEAD_DIM + 4;  // weighted values, then the top score and the sum of weights

union WarpMemory {
  uint4 page[2][PAGE_SIZE][OCTETS + 1];  // keys, then values; rows are padded against bank conflicts
  float parts[8][PART_FLOATS];
};
static_assert(sizeof(WarpMemory) * WARPS == SHARED_BYTES, "attention.py must mirror WarpMemory");

// Two features of one column, summed over some of the keys.
struct Part {
  float2 values;
  float top, weight;
};

template <int COUNT>
INLINE Part merge(const Part (&parts)[COUNT]) {
  Part whole = {{0, 0}, LOWEST, 0};
#pragma unroll
  for (int i = 0; i < COUNT; i++) whole.top = fmaxf(whole.top, parts[i].top);
#pragma unroll
  for (int i = 0; i < COUNT; i++) {
    const float factor = exp2f(parts[i].top - whole.top);
    whole.values.x += factor * parts[i].values.x, whole.values.y += factor * parts[i].values.y;
    whole.weight += factor * parts[i].weight;
  }
  return whole;
}

// Copies the rows of a page that `wanted` picks. Rows from `filled` on may hold NaNs, and become zeros.
template <class Wanted>
INLINE void fetch(uint4 (&to)[PAGE_SIZE][OCTETS + 1], const Element* from, int filled, Wanted wanted) {
#pragma unroll
  for (int i = 0; i < SLICES; i++) {
    const int octet = i * 32 + threadIdx.x % 32, row = octet / OCTETS;
    if (wanted(row)) copy_async(&to[row][octet % OCTETS], from + octet * 8, row < filled);
  }
  commit_copies();
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) attention(
    const Element* queries, int query_stride, int all_rows, int max_splits, const Element* cache,
    const int* lengths, const int* cached_lengths,
    const int* tables, const int* page_table, int table_stride, int window, float scale_log2,
    float* shared_parts, unsigned* arrivals, Element* out) {
  DYNAMIC_SHARED(memory);
  __shared__ bool is_last;
  WarpMemory* warps = (WarpMemory*)memory;
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int split = blockIdx.x % max_splits, task = blockIdx.x / max_splits;
  const int head_block = task % (KV_HEADS * HEAD_BLOCKS), row = task / (KV_HEADS * HEAD_BLOCKS);
  const int kv_head = head_block / HEAD_BLOCKS, first_head = kv_head * GROUP_HEADS + head_block % HEAD_BLOCKS * 8;
  signal_next_kernel();

  // The step's description came by a copy before the step began, so it can be read before the wait.
  const bool is_spare = row >= all_rows;
  const int length = is_spare ? 0 : lengths[row], cached = is_spare ? 0 : cached_lengths[row], table = is_spare ? 0 : tables[row];
  int rows = 1;
  while (rows < BLOCK_ROWS && row + rows < all_rows && tables[row + rows] == table && lengths[row + rows] == length + rows) rows++;
  const int longest = length + rows - 1, end_page = ceil_div(longest, PAGE_SIZE);
  const int first_page = max(length - window, 0) / PAGE_SIZE;
  const int splits = min(max_splits, ceil_div(end_page - first_page, WARPS));
  if (length == 0 || (length - 1 - cached) % BLOCK_ROWS || split >= splits) {
    // One block keeps the chain whole. A lone row's idle blocks stay too, so that the next kernel spreads evenly.
    if (blockIdx.x == 0 || all_rows == 1) wait_for_earlier_kernels();
    return;
  }
  const int columns = HEAD_BLOCKS > 1 ? min(8, (kv_head + 1) * GROUP_HEADS - first_head) : rows * BLOCK_HEADS;
  auto column_offset = [&](int column, int stride) {
    return (row + column / BLOCK_HEADS) * stride + (first_head + column % BLOCK_HEADS) * HEAD_DIM;
  };

  auto& [keys, values] = warps[warp].page;
  const int* pages = page_table + (Offset)table * table_stride;
  auto locate = [&](int page) { return cache + cache_offset(page < end_page ? pages[page] : 0, 0, kv_head, 0, KV_HEADS, HEAD_DIM); };
  constexpr int TO_VALUES = KV_HEADS * PAGE_SIZE * HEAD_DIM;
  int page = first_page + warp * splits + split;
  const Element* source = locate(page);
  auto fetch_first = [&](bool new_rows) {
    const int start = page * PAGE_SIZE;
    auto wanted = [&](int i) { return page < end_page && (start + i >= cached && start + i < longest) == new_rows; };
    fetch(keys, source, longest - start, wanted);
    fetch(values, source + TO_VALUES, longest - start, wanted);
  };
  fetch_first(false);
  wait_for_earlier_kernels();
  fetch_first(true);

  unsigned query[2 * SLICES];
  const unsigned* query_row = (const unsigned*)(queries + column_offset(min(lane / 4, columns - 1), query_stride));
#pragma unroll
  for (int i = 0; i < 2 * SLICES; i++) query[i] = query_row[4 * i + lane % 4];

  // A lane holds columns 2 * (lane % 4) and the next, for keys and features lane / 4 and 8 further.
  float sums[SLICES][4] = {}, top[2] = {LOWEST, LOWEST}, weight[2] = {0, 0};
  for (; page < end_page; page += WARPS * splits) {
    const int next = page + WARPS * splits;
    auto wanted = [&](int) { return next < end_page; };
    source = locate(next);

    float scores[4] = {};
    await_copies<1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < SLICES; i++)
      mma(scores, load_matrices<false>(&keys[lane % 16][2 * i + lane / 16]), query[2 * i], query[2 * i + 1]);
    __syncwarp();
    fetch(keys, source, longest - next * PAGE_SIZE, wanted);

    float fade[2];
#pragma unroll
    for (int c = 0; c < 2; c++) {
      const int distance = length + min(lane % 4 * 2 + c, columns - 1) / BLOCK_HEADS - page * PAGE_SIZE - lane / 4;
      const bool near_seen = distance > 0 && distance <= window, far_seen = distance > 8 && distance - 8 <= window;
      const float near = near_seen ? scores[c] * scale_log2 : LOWEST, far = far_seen ? scores[2 + c] * scale_log2 : LOWEST;
      const float new_top = fmaxf(top[c], across_lanes<4>(fmaxf(near, far), Max()));
      scores[c] = near_seen ? exp2f(near - new_top) : 0, scores[2 + c] = far_seen ? exp2f(far - new_top) : 0;
      fade[c] = exp2f(top[c] - new_top), top[c] = new_top;
      weight[c] = weight[c] * fade[c] + scores[c] + scores[2 + c];
    }
    const unsigned near = transpose_matrix(make_pair(scores[0], scores[1])), far = transpose_matrix(make_pair(scores[2], scores[3]));

    await_copies<1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < SLICES; i++) {
#pragma unroll
      for (int j = 0; j < 4; j++) sums[i][j] *= fade[j % 2];
      mma(sums[i], load_matrices<true>(&values[lane % 8 + lane / 16 * 8][2 * i + lane / 8 % 2]), near, far);
    }
    __syncwarp();
    fetch(values, source + TO_VALUES, longest - next * PAGE_SIZE, wanted);
  }

#pragma unroll
  for (int c = 0; c < 2; c++) {
    float* part = warps[warp].parts[lane % 4 * 2 + c];
#pragma unroll
    for (int i = 0; i < 2 * SLICES; i++) part[8 * i + lane / 4] = sums[i / 2][i % 2 * 2 + c];
    const float all_weight = across_lanes<4>(weight[c], Sum());
    if (lane < 4) part[HEAD_DIM] = top[c], part[HEAD_DIM + 1] = all_weight;
  }
  __syncthreads();

  auto finish = [&](int column, int feature, Part part) {
    const float inverse = __fdividef(1, part.weight);
    *(unsigned*)(out + column_offset(column, HEADS * HEAD_DIM) + feature) = make_pair(part.values.x * inverse, part.values.y * inverse);
  };
  auto shared_part = [&](int of_split, int column) { return shared_parts + ((task * max_splits + of_split) * 8 + column) * PART_FLOATS; };
  for (int i = 2 * threadIdx.x; i < columns * HEAD_DIM; i += 2 * THREADS) {
    const int column = i / HEAD_DIM, feature = i % HEAD_DIM;
    Part parts[WARPS];
#pragma unroll
    for (int w = 0; w < WARPS; w++) {
      const float* from = warps[w].parts[column];
      parts[w] = {*(const float2*)(from + feature), from[HEAD_DIM], from[HEAD_DIM + 1]};
    }
    const Part part = merge(parts);
    if (splits == 1) {
      finish(column, feature, part);
    } else {
      *(float2*)(shared_part(split, column) + feature) = part.values;
      if (feature == 0) *(float2*)(shared_part(split, column) + HEAD_DIM) = {part.top, part.weight};
    }
  }
  if (splits == 1) return;

  __syncthreads();
  if (threadIdx.x == 0) {
    is_last = arrive(arrivals + task) == splits - 1;
    if (is_last) arrivals[task] = 0;
  }
  __syncthreads();
  if (!is_last) return;
  for (int i = 2 * threadIdx.x; i < columns * HEAD_DIM; i += 2 * THREADS) {
    const int column = i / HEAD_DIM, feature = i % HEAD_DIM;
    Part parts[MAX_SPLITS];
#pragma unroll
    for (int s = 0; s < MAX_SPLITS; s++) {
      const float* from = shared_part(min(s, splits - 1), column);
      const float2 totals = __ldcg((const float2*)(from + HEAD_DIM));
      parts[s] = {__ldcg((const float2*)(from + feature)), s < splits ? totals.x : 2 * LOWEST, totals.y};
    }
    finish(column, feature, merge(parts));
  }
}
