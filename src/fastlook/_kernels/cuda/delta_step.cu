// A few new rows of each sequence through a gated delta net: convolution, state update and gated norm.
//
// A block serves one head of one run, with the state in its registers: four lanes hold a value's keys.
// It rebuilds the state from the last full page and the log while the projection before it is still running,
// and stores it only at a page's end. So a step writes little, and rolling back needs nothing.
#include <delta.cuh>

constexpr int THREADS = 4 * DIM, WARPS = THREADS / 32, QUADS = DIM / 16;
enum { QUERY, KEY, VALUE, GATE };

struct alignas(16) Shared {
  float planes[4][PAGE_SIZE][DIM];
  float decays[PAGE_SIZE], betas[PAGE_SIZE], overlaps[PAGE_SIZE];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "delta.py must mirror Shared");

INLINE float4 add_scaled(float4 a, float fade, float4 b, float weight) {
  return {a.x * fade + b.x * weight, a.y * fade + b.y * weight, a.z * fade + b.z * weight, a.w * fade + b.w * weight};
}
INLINE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// `is_piece` tells of the rows at a long run's end, whose state this very step has written.
extern "C" __global__ void __launch_bounds__(THREADS, 2) delta_step(
    const Element* x, int stride, const Element* gates, int gate_stride, const Parameters* parameters, float eps, Page* cache,
    Element* out, int all_rows, int is_piece, const int* lengths, const int* cached, const int* tables, const int* page_table, int table_stride) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)memory;
  const int head = blockIdx.x, plane = threadIdx.x / DIM, feature = threadIdx.x % DIM, lane = threadIdx.x % 32;
  const int value = threadIdx.x / 4, quad_lane = threadIdx.x % 4;
  int row = blockIdx.y;
  signal_next_kernel();
  if (is_piece) wait_for_earlier_kernels();

  int at = lengths[row] - 1, end = at + 1;
  if (at < 0 || (row && at != cached[row])) {
    if (!row) wait_for_earlier_kernels();  // these keep the chain whole
    return;
  }
  const int* pages = page_table + (Offset)tables[row] * table_stride;
  for (int next = row + 1; next < all_rows && lengths[next] == end + 1 && cached[next] == cached[row]; next++) end++;
  int page = pages[at / PAGE_SIZE];
  const int logged = at % PAGE_SIZE, page_before = at < PAGE_SIZE ? 0 : pages[at / PAGE_SIZE - 1];

  float4 state[QUADS] = {};
  if (at >= PAGE_SIZE)
#pragma unroll
    for (int i = 0; i < QUADS; i++) {
      const uint4 bits = load_early((const uint4*)cache[page_before].state[head][value] + 4 * i + quad_lane);
      state[i] = {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z), __uint_as_float(bits.w)};
    }
  for (int i = threadIdx.x; i < logged * DIM / 2; i += THREADS) {
    const Record& record = cache[page].log[i / (DIM / 2)];
    const int is_update = i / (DIM / 4) % 2, first = i % (DIM / 4) * 4;
    const float* from = is_update ? record.updates + head * DIM : record.keys + head / GROUP * DIM;
    copy_async(&shared.planes[KEY + is_update][i / (DIM / 2)][first], from + first, true);
  }
  commit_copies();
  if (threadIdx.x < logged) shared.decays[threadIdx.x] = cache[page].log[threadIdx.x].decays[head];
  const int channel = feature + (plane < VALUE ? plane * KEYS + head / GROUP * DIM : 2 * KEYS + (plane - VALUE) * VALUES + head * DIM);
  Convolution convolution = {plane == GATE ? float4{parameters->norm[feature]} : parameters->taps[channel]};
#pragma unroll
  for (int back = 1; back <= 3; back++)
    if (plane != GATE && at >= back)
      convolution.inputs[3 - back] = cache[logged >= back ? page : page_before].log[(at - back) % PAGE_SIZE].inputs[channel];
  await_copies<0>();
  __syncthreads();
  auto quad_of = [&](int which, int t, int i) { return ((const float4*)shared.planes[which][t])[4 * i + quad_lane]; };
  float fade = 1;
  for (int t = 0; t < logged; t++) fade *= shared.decays[t];
#pragma unroll
  for (int i = 0; i < QUADS; i++) state[i] = {state[i].x * fade, state[i].y * fade, state[i].z * fade, state[i].w * fade};
  fade = 1;
#pragma unroll 1
  for (int t = logged - 1; t >= 0; fade *= shared.decays[t--]) {
    const float update = shared.planes[VALUE][t][value] * fade;
#pragma unroll
    for (int i = 0; i < QUADS; i++) state[i] = add_scaled(state[i], 1, quad_of(KEY, t, i), update);
  }
  __syncthreads();
  wait_for_earlier_kernels();

  const bool is_first_of_group = head % GROUP == 0;
#pragma unroll 1
  while (true) {  // a page at a time; page 0 stands for one that nobody will read
    const int rows = min(end - at, PAGE_SIZE - at % PAGE_SIZE);
    Record* log = cache[page].log + at % PAGE_SIZE;
    if (const int t = THREADS - 1 - threadIdx.x; t < rows) {
      const Element* own = gates + (Offset)(row + t) * gate_stride;
      shared.betas[t] = sigmoid(to_float(own[head])), shared.decays[t] = __expf(parameters->log_decay(own, head));
      if (page) log[t].decays[head] = shared.decays[t];
    }
#pragma unroll 1
    for (int first = 0; first < rows; first += 4) {
      Element loaded[4];
#pragma unroll
      for (int i = 0; i < 4; i++) loaded[i] = x[(Offset)(row + min(first + i, rows - 1)) * stride + channel];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        if (first + i == rows) break;
        const float input = to_float(loaded[i]);
        shared.planes[plane][first + i][feature] = plane == GATE ? convolution.taps.x * activated<SILU>(input) : convolution.next(input);
        if (page && (plane == VALUE || (plane < VALUE && is_first_of_group))) log[first + i].inputs[channel] = input;
      }
    }
    __syncthreads();

#pragma unroll 1
    for (int t = threadIdx.x / 32; t < rows; t += WARPS) {
      const Spread query = Spread::of(shared.planes[QUERY][t]), key = Spread::of(shared.planes[KEY][t]);
      const float query_factor = query.inverse_length() * rsqrtf(DIM), key_factor = key.inverse_length(), overlap = query.dot(key);
#pragma unroll
      for (int i = 0; i < DIM / 32; i++) {
        shared.planes[QUERY][t][32 * i + lane] = query.at[i] * query_factor, shared.planes[KEY][t][32 * i + lane] = key.at[i] * key_factor;
        if (page && is_first_of_group) log[t].keys[head / GROUP * DIM + 32 * i + lane] = key.at[i] * key_factor;
      }
      if (lane == 0) shared.overlaps[t] = overlap * query_factor * key_factor;
    }
    __syncthreads();

#pragma unroll 1
    for (int t = 0; t < rows; t++) {
      const float decay = shared.decays[t], wanted = shared.planes[VALUE][t][value];
      float recalled = 0, answer = 0;
#pragma unroll
      for (int i = 0; i < QUADS; i++) recalled += dot(state[i], quad_of(KEY, t, i)), answer += dot(state[i], quad_of(QUERY, t, i));
      recalled = across_lanes<1, 4>(recalled, Sum()), answer = across_lanes<1, 4>(answer, Sum());
      const float update = shared.betas[t] * (wanted - decay * recalled);
      __syncwarp();  // the keys are read again, which spares their registers
      if (quad_lane == 0) shared.planes[VALUE][t][value] = decay * answer + shared.overlaps[t] * update;
      if (quad_lane == 1 && page) log[t].updates[head * DIM + value] = update;
      if (at + t + 1 < end || end % PAGE_SIZE == 0)
#pragma unroll
        for (int i = 0; i < QUADS; i++) state[i] = add_scaled(state[i], decay, quad_of(KEY, t, i), update);
    }
    __syncthreads();

#pragma unroll 1
    for (int t = threadIdx.x / 32; t < rows; t += WARPS) {
      const Spread answer = Spread::of(shared.planes[VALUE][t]), gate = Spread::of(shared.planes[GATE][t]);
      const float factor = rsqrtf(answer.dot(answer) * (1.0f / DIM) + eps);
#pragma unroll
      for (int i = 0; i < DIM / 32; i++) out[(Offset)(row + t) * VALUES + head * DIM + 32 * i + lane] = to_element(answer.at[i] * factor * gate.at[i]);
    }
    at += rows, row += rows;
    if (page && at % PAGE_SIZE == 0)
#pragma unroll
      for (int i = 0; i < QUADS; i++) ((float4*)cache[page].state[head][value])[4 * i + quad_lane] = state[i];
    if (at == end) return;
    page = pages[at / PAGE_SIZE];
    __syncthreads();
  }
}
