// A few new rows of each sequence through a gated delta net: convolution, state update and gated norm.
//
// A block serves one head of one run. Within a page, the state is that of the page before, faded, plus the
// outer product of each later token's update and key. A row is answered from those terms, and they are added
// up and stored only at the page's end. So a step writes little, and rolling back needs nothing.
//
// Sixteen lanes hold four values of the old state, and each of them one token's updates of those values.
// DIM / 4 lanes hold one token's key.
#include <delta.cuh>

constexpr int THREADS = 4 * DIM, WARPS = THREADS / 32, QUADS = DIM / 4, WIDE = DIM < 64 ? 2 : 4, PIECES = DIM / 16 / WIDE;
enum { QUERY, KEY, VALUE, GATE };

template <int N>
struct alignas(4 * N) Floats {
  float at[N];

  INLINE static Floats of(const float* vector, int nth) { return ((const Floats*)vector)[nth]; }
  INLINE void store(float* vector, int nth) const { ((Floats*)vector)[nth] = *this; }
  INLINE float dot(const Floats& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < N; i++) sum += at[i] * other.at[i];
    return sum;
  }
  INLINE void scale(float factor) {
#pragma unroll
    for (int i = 0; i < N; i++) at[i] *= factor;
  }
};

// `is_piece` tells of the rows at a long run's end, whose state this very step has written.
extern "C" __global__ void __launch_bounds__(THREADS, 2) delta_step(
    const Element* x, int stride, const Element* gates, int gate_stride, const Parameters* parameters, float eps, Page* cache,
    Element* out, int all_rows, int is_piece, const int* lengths, const int* cached, const int* tables, const int* page_table, int table_stride) {
  __shared__ Floats<4> planes[4][QUADS], keys[PAGE_SIZE][QUADS];
  __shared__ float ties[2][PAGE_SIZE], squares[WARPS];
  const int head = blockIdx.x, plane = threadIdx.x / DIM, feature = threadIdx.x % DIM;
  const int values = threadIdx.x / 16, slot = threadIdx.x % 16, token = threadIdx.x / QUADS, quad = threadIdx.x % QUADS;
  int row = blockIdx.y;
  signal_next_kernel();
  if (is_piece) wait_for_earlier_kernels();

  const int length = lengths[row], run_start = cached[row], table = tables[row];
  int at = length - 1;
  if (at < 0 || (row && at != run_start)) {
    if (!row) wait_for_earlier_kernels();  // these keep the chain whole
    return;
  }
  const int* pages = page_table + (Offset)table * table_stride;
  int page = pages[at / PAGE_SIZE];
  const int logged = at % PAGE_SIZE, page_before = at < PAGE_SIZE ? 0 : pages[at / PAGE_SIZE - 1];

  Floats<WIDE> state[4][PIECES] = {};
  if (at >= PAGE_SIZE)
#pragma unroll
    for (int i = 0; i < 4 * PIECES; i++)
      state[i / PIECES][i % PIECES] = Floats<WIDE>::of(cache[page_before].state[head][4 * values + i / PIECES], i % PIECES * 16 + slot);
  Floats<4> key = {}, updates = {};
  if (token < logged) key = Floats<4>::of(cache[page].log[token].keys + head / GROUP * DIM, quad);
  if (slot < logged) updates = Floats<4>::of(cache[page].log[slot].updates + head * DIM, values);
  float fade = slot < logged ? cache[page].log[slot].decays[head] : 1;
  const int channel = feature + (plane < VALUE ? plane * KEYS + head / GROUP * DIM : 2 * KEYS + (plane - VALUE) * VALUES + head * DIM);
  Convolution convolution = {plane == GATE ? float4{parameters->norm[feature]} : parameters->taps[channel]};
#pragma unroll
  for (int back = 1; back <= 3; back++)
    if (plane != GATE && at >= back)
      convolution.inputs[3 - back] = cache[logged >= back ? page : page_before].log[(at - back) % PAGE_SIZE].inputs[channel];
  const Decay rule = parameters->decay_of(head);
  wait_for_earlier_kernels();

#pragma unroll 1
  for (bool is_first = true;; is_first = false) {  // page 0 stands for one that nobody will read
    const float input = to_float(x[(Offset)row * stride + channel]);
    const Element b = gates[row * gate_stride + head], a = gates[row * gate_stride + HEADS + head];
    const bool goes_on = row + 1 < all_rows && lengths[row + 1] == at + 2 && cached[row + 1] <= at;
    const int place = at % PAGE_SIZE;
    Record& record = cache[page].log[place];
    if (is_first) {  // an update fades by every later token's decay, and the old state by all of them
      float later = 1;
#pragma unroll
      for (int bit = 1; bit < PAGE_SIZE; bit *= 2) {
        const float other = __shfl_xor_sync(ALL_LANES, fade, bit);
        later *= slot & bit ? 1 : other, fade *= other;
      }
      updates.scale(later);
    }
    planes[plane][feature / 4].at[feature % 4] = plane == GATE ? convolution.taps.x * activated<SILU>(input) : convolution.next(input);
    const bool is_first_of_group = head % GROUP == 0;
    if (page && (plane == VALUE || (plane < VALUE && is_first_of_group))) record.inputs[channel] = input;
    const float decay = rule.of(a);
    if (page && threadIdx.x == 0) record.decays[head] = decay;
    fade *= decay, updates.scale(decay);
    __syncthreads();

    float factors[2];  // that norm the query and the key
    if (token == place) key = planes[KEY][quad];
#pragma unroll
    for (int which = KEY; which >= QUERY; which--) {
      const Floats<4> own = planes[which][quad];
      const float length = across_lanes<1, QUADS>(own.dot(own), Sum()), overlap = across_lanes<1, QUADS>(own.dot(key), Sum());
      factors[which] = rsqrtf(length + 1e-6f) * (which == QUERY ? rsqrtf(DIM) : 1);
      if (quad == 0) ties[which][token] = overlap * factors[which];
      if (which == KEY && token == place) key.scale(factors[KEY]);
    }
    if (page && is_first_of_group && token == place) key.store(record.keys + head / GROUP * DIM, quad);
    __syncthreads();

    auto recall = [&](int which) {  // the faded state times the query or the key
      Floats<4> sums = {};
#pragma unroll
      for (int i = 0; i < PIECES; i++) {
        const Floats<WIDE> own = Floats<WIDE>::of(planes[which][0].at, i * 16 + slot);
#pragma unroll
        for (int v = 0; v < 4; v++) sums.at[v] += state[v][i].dot(own);
      }
#pragma unroll
      for (int v = 0; v < 4; v++) sums.at[v] = across_lanes<1, 16>(sums.at[v] * (fade * factors[which]) + updates.at[v] * ties[which][slot], Sum());
      return sums;
    };
    const Floats<4> recalled = recall(KEY);
    if (slot == place) {
      const float beta = sigmoid(to_float(b));
#pragma unroll
      for (int v = 0; v < 4; v++) updates.at[v] = beta * (planes[VALUE][values].at[v] - recalled.at[v]);
      if (page) updates.store(record.updates + head * DIM, values);
    }
    Floats<4> answer = recall(QUERY);
    const float square = across_lanes<16>(answer.dot(answer), Sum());
    if (threadIdx.x % 32 == 0) squares[threadIdx.x / 32] = square;
#pragma unroll
    for (int v = 0; v < 4; v++) answer.at[v] *= planes[GATE][values].at[v];
    if (place == PAGE_SIZE - 1) keys[token][quad] = key;
    __syncthreads();

    answer.scale(rsqrtf(across_lanes<1, WARPS>(squares[threadIdx.x % WARPS], Sum()) * (1.0f / DIM) + eps));
    if (slot == 0) ((uint2*)(out + (Offset)row * VALUES + head * DIM))[values] = {make_pair(answer.at[0], answer.at[1]), make_pair(answer.at[2], answer.at[3])};

    if (place == PAGE_SIZE - 1) {
#pragma unroll
      for (int i = 0; i < 4 * PIECES; i++) state[i / PIECES][i % PIECES].scale(fade);
#pragma unroll 1
      for (int t = 0; t < PAGE_SIZE; t++)
#pragma unroll
        for (int v = 0; v < 4; v++) {
          const float update = __shfl_sync(ALL_LANES, updates.at[v], threadIdx.x % 32 / 16 * 16 + t);
#pragma unroll
          for (int i = 0; i < WIDE * PIECES; i++)
            state[v][i / WIDE].at[i % WIDE] += update * Floats<WIDE>::of(keys[t][0].at, i / WIDE * 16 + slot).at[i % WIDE];
        }
      if (page)
#pragma unroll
        for (int i = 0; i < 4 * PIECES; i++) state[i / PIECES][i % PIECES].store(cache[page].state[head][4 * values + i / PIECES], i % PIECES * 16 + slot);
      key = updates = {}, fade = 1;
      if (goes_on) page = pages[at / PAGE_SIZE + 1];
    }
    if (!goes_on) return;
    at++, row++;
  }
}
