// Attention of a few new rows over their sequences' pages.
//
// A block serves one KV head and TILES tiles of 8 queries ("columns"): that head's query heads, for as many
// consecutive rows of one sequence as fit. Pages are dealt out to blocks ("splits") and then to warps.
// Each warp fetches its own pages, and a team of TILES warps reads them, one tile each.
// Keys are the tensor cores' 16-row operand.
//
// Constants: HEADS, KV_HEADS, HEAD_DIM, WARPS, TILES, FP8_CACHE; PREFETCH, whether second pages are brought to L2 early.
#include <pages.cuh>
#include <softmax_parts.cuh>

constexpr int THREADS = 32 * WARPS, TEAMS = WARPS / TILES, PAIRS = HEAD_DIM / 2;
constexpr int COLUMNS = 8 * TILES, GROUP_HEADS = HEADS / KV_HEADS, BLOCK_HEADS = GROUP_HEADS < COLUMNS ? GROUP_HEADS : COLUMNS;
constexpr int BLOCK_ROWS = COLUMNS / BLOCK_HEADS, HEAD_BLOCKS = ceil_div(GROUP_HEADS, COLUMNS);
constexpr int MOST_BLOCK_PAGES = 256;  // beyond them a sequence is split further, lest it hold up a batch of short ones
static_assert(WARPS % TILES == 0 && BLOCK_ROWS <= 32);

union WarpMemory {
  Pages page;
  float sums[8][HEAD_DIM + 4];  // weighted values, then the top score and the sum of weights
};
static_assert(sizeof(WarpMemory) == sizeof(Pages) && sizeof(Pages) * WARPS == SHARED_BYTES, "attention.py must mirror WarpMemory");

INLINE void sync_team() { TILES == 1 ? __syncwarp() : __syncthreads(); }

// Blocks start at every `row_step`-th row. Those at a row that an earlier row's block serves do nothing.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) attention(
    const Element* queries, int query_stride, int all_rows, int row_step, int max_splits, int usual_splits, const uint4* cache,
    const int* lengths, const int* cached_lengths, const int* tables, const int* page_table, int table_stride,
    int window, float scale_log2, float4* mailboxes, Element* out) {
  DYNAMIC_SHARED(memory);
  WarpMemory* warps = (WarpMemory*)memory;
  const unsigned warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), tile = warp % TILES;
  const int lane = threadIdx.x % 32;
  WarpMemory* team = warps + (warp - tile);
  const int split = blockIdx.x % max_splits, task = blockIdx.x / max_splits;
  const int head_block = task % (KV_HEADS * HEAD_BLOCKS), row = task / (KV_HEADS * HEAD_BLOCKS) * row_step;
  const int kv_head = head_block / HEAD_BLOCKS, first_head = kv_head * GROUP_HEADS + head_block % HEAD_BLOCKS * COLUMNS;
  signal_next_kernel();

  // The step's description was complete before its first layer began, so it can be read before the wait.
  const int lane_row = min(row + lane, all_rows - 1), lane_length = lengths[lane_row], lane_table = tables[lane_row];
  const int cached = cached_lengths[min(row, all_rows - 1)];
  const int length = __shfl_sync(ALL_LANES, lane_length, 0), table = __shfl_sync(ALL_LANES, lane_table, 0);
  const bool continues = lane >= BLOCK_ROWS || (lane_table == table && lane_length == length + lane);
  const int rows = BLOCK_ROWS - across_lanes(continues ? 0 : BLOCK_ROWS - lane, Max());
  const int longest = length + rows - 1, end_page = ceil_div(longest, PAGE_SIZE);
  const int first_page = max(length - window, 0) / PAGE_SIZE;
  const int wanted_splits = max(usual_splits, ceil_div(end_page - first_page, MOST_BLOCK_PAGES));
  const int splits = min(min(max_splits, wanted_splits), ceil_div(end_page - first_page, TEAMS));
  if (row >= all_rows || length == 0 || (length - 1 - cached) % BLOCK_ROWS || split >= splits) {
    // One block keeps the chain whole. A lone run's idle blocks stay too, so that the next kernel spreads evenly.
    if (blockIdx.x == 0 || all_rows == 1 || row_step > 1) wait_for_earlier_kernels();
    return;
  }
  const int columns = HEAD_BLOCKS > 1 ? min(COLUMNS, (kv_head + 1) * GROUP_HEADS - first_head) : rows * BLOCK_HEADS;
  auto column_offset = [&](unsigned column, unsigned stride) {
    return (row + column / BLOCK_HEADS) * stride + (first_head + column % BLOCK_HEADS) * HEAD_DIM;
  };

  // In a round each team takes a page, then each a second, and so on. Places count tokens.
  const int member_gap = TEAMS * splits * PAGE_SIZE, round_gap = TILES * member_gap;
  const int block_start = (first_page + split) * PAGE_SIZE, team_offset = warp / TILES * splits * PAGE_SIZE;
  int start = block_start + team_offset, own_start = start + tile * member_gap;
  const int* pages = page_table + (Offset)table * table_stride;
  auto look_up = [&](int place) { return pages[(unsigned)min(place, longest - 1) / PAGE_SIZE]; };
  auto locate = [&](int page) { return cache + ((Offset)page * 2 * KV_HEADS + kv_head) * PAGE_PIECES; };
  auto& own = warps[warp].page;
  const uint4* source = locate(look_up(own_start));
  int next_page = look_up(own_start + round_gap);
  fetch(own.keys, source, own_start < longest, cached - own_start);
  fetch(own.values, source + TO_VALUES, own_start < longest, cached - own_start);
  if (PREFETCH && own_start + round_gap < longest)
    prefetch(locate(next_page), 16 * PAGE_PIECES), prefetch(locate(next_page) + TO_VALUES, 16 * PAGE_PIECES);
  const unsigned* query_row = (const unsigned*)(queries + column_offset(min(8 * (int)tile + lane / 4, columns - 1), query_stride)) + query_word(0, lane % 4);
  wait_for_earlier_kernels();

  unsigned query[2 * SLICES];
#pragma unroll
  for (int i = 0; i < 2 * SLICES; i++) query[i] = query_row[query_word(i, 0)];
  if (own_start + PAGE_SIZE > cached && own_start < longest) {  // this step wrote to the page
    await_copies<0>();
    fetch(own.keys, source, true, longest - own_start);
    fetch(own.values, source + TO_VALUES, true, longest - own_start);
  }

  // A lane holds columns 2 * (lane % 4) and the next, for keys and features lane / 4 and 8 further.
  float sums[SLICES][4] = {}, top[2] = {LOWEST, LOWEST}, weight[2] = {0, 0};
#pragma unroll 1
  for (; start - (TILES > 1) * team_offset < longest; start += round_gap) {  // teams share their barriers
    own_start += round_gap;
    source = locate(next_page), next_page = look_up(own_start + round_gap);

    float scores[TILES][4] = {};
    await_copies<1>();
    sync_team();
    score(scores, &team->page, query);  // a missing page's are masked below
    sync_team();
    fetch(own.keys, source, own_start < longest, longest - own_start);

    float fade[2];
#pragma unroll
    for (int c = 0; c < 2; c++) {
      const int newest = length - 1 + min(8 * tile + lane % 4u * 2 + c, columns - 1u) / BLOCK_HEADS - start - lane / 4;
      float largest = top[c];
#pragma unroll
      for (int i = 0; i < 2 * TILES; i++) {
        const unsigned age = newest - i / 2 * member_gap - i % 2 * 8;  // a later key's wraps round
        float& score = scores[i / 2][i % 2 * 2 + c];
        score = age < window ? score * scale_log2 : 2 * LOWEST;
        largest = fmaxf(largest, score);
      }
      largest = across_lanes<4>(largest, Max());
      fade[c] = fast_exp2(top[c] - largest), top[c] = largest, weight[c] *= fade[c];
#pragma unroll
      for (int i = 0; i < 2 * TILES; i++) {
        float& score = scores[i / 2][i % 2 * 2 + c];
        weight[c] += score = fast_exp2(score - largest);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * SLICES; i++) sums[i / 4][i % 4] *= fade[i % 2];

    await_copies<1>();
    sync_team();
#pragma unroll
    for (int m = 0; m < TILES; m++) {
      if (TILES > 1 && start + m * member_gap >= longest) break;
      add_values(sums, team[m].page.values, scores[m]);
    }
    sync_team();
    fetch(own.values, source + TO_VALUES, own_start < longest, longest - own_start);
  }

#pragma unroll
  for (int c = 0; c < 2; c++) {
    float* to = warps[warp].sums[lane % 4 * 2 + c];
#pragma unroll
    for (int i = 0; i < 2 * SLICES; i++) to[sum_feature(i, lane / 4)] = sums[i / 2][i % 2 * 2 + c];
    const float all_weight = across_lanes<4>(weight[c], Sum());
    if (lane < 4) to[HEAD_DIM] = top[c], to[HEAD_DIM + 1] = all_weight;
  }
  __syncthreads();

  auto finish = [&](unsigned item, Part whole) {
    ((unsigned*)(out + column_offset(item / PAIRS, HEADS * HEAD_DIM)))[item % PAIRS] = whole.average();
  };
  const Exchange<COLUMNS * PAIRS> exchange = {mailboxes + (blockIdx.x - split) * COLUMNS * PAIRS, (unsigned)split, (unsigned)splits};
#pragma unroll 1
  for (unsigned item = threadIdx.x; item < columns * PAIRS; item += THREADS) {
    Part parts[TEAMS];
#pragma unroll
    for (int t = 0; t < TEAMS; t++) {
      const float2* from = (const float2*)warps[t * TILES + item / PAIRS / 8].sums[item / PAIRS % 8];
      parts[t] = {from[item % PAIRS], from[PAIRS].x, from[PAIRS].y};
    }
    if (splits == 1) finish(item, merge(parts));
    else exchange.post(item, merge(parts));
  }
  if (splits > 1) exchange.merge_own_share(columns * PAIRS, warp, WARPS, finish);
}
