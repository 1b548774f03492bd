// Whole pages of one sequence through a gated delta net, on tensor cores. A page of 16 tokens is a chunk.
//
// `prepare` does for every chunk at once what does not depend on the state: the convolution, and the triangular
// system that ties a chunk's updates to one another. `scan` then walks the chunks, and `finish` is the gated norm.
#include <delta.cuh>

constexpr int SLICES = DIM / 16, SCAN_WARPS = SLICES < 4 ? SLICES : 4, STAGES = 4;

// Rows are padded against bank conflicts.
struct KeyChunk {
  uint4 queries[PAGE_SIZE][DIM / 8 + 1], keys[PAGE_SIZE][DIM / 8 + 1];
};
struct alignas(16) Ties {
  Element solution[PAGE_SIZE][24];  // from the values that the state does not recall to the updates
  Element reading[PAGE_SIZE][24];   // from the updates to the outputs
  float since_start[PAGE_SIZE], until_end[PAGE_SIZE];  // decays
};
struct HeadChunk {
  Ties ties;
  uint4 values[DIM][2];  // transposed
};
struct Chunk {
  KeyChunk key_heads[KEY_HEADS];
  HeadChunk heads[HEADS];
};
struct Stage {
  KeyChunk own;
  Ties ties;
  unsigned values[16 * SCAN_WARPS][8];
};
static_assert(sizeof(Chunk) == CHUNK_BYTES && sizeof(Stage) * STAGES == SHARED_BYTES, "delta.py must mirror these");

// A warp's view of one head's vector.
struct Spread {
  float at[DIM / 32];

  INLINE static Spread of(const float* vector) {
    Spread out;
#pragma unroll
    for (int i = 0; i < DIM / 32; i++) out.at[i] = vector[32 * i + threadIdx.x % 32];
    return out;
  }
  INLINE float dot(const Spread& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < DIM / 32; i++) sum += at[i] * other.at[i];
    return across_lanes(sum, Sum());
  }
  INLINE float inverse_length() const { return rsqrtf(dot(*this) + 1e-6f); }
};

template <bool TRANSPOSED, class Rows>
INLINE uint4 load_square(const Rows& rows, int slice) {
  return load_matrices<TRANSPOSED>((const uint4*)rows[threadIdx.x % 16] + 2 * slice + threadIdx.x % 32 / 16);
}

// sums[16 x 16] += a * b transposed
INLINE void multiply(float (&sums)[2][4], uint4 a, uint4 b) { mma(sums[0], a, b.x, b.z), mma(sums[1], a, b.y, b.w); }

INLINE uint4 as_operand(const float* near, const float* far) {
  return {make_pair(near[0], near[1]), make_pair(near[2], near[3]), make_pair(far[0], far[1]), make_pair(far[2], far[3])};
}

// `pages` starts at the first chunk's, and `start` is that chunk's place in the sequence.
extern "C" __global__ void __launch_bounds__(2 * DIM) prepare(
    const Element* x, int stride, const Element* gates, int gate_stride, const Parameters* parameters, Page* cache,
    const int* pages, int start, Chunk* chunks) {
  __shared__ float planes[2][PAGE_SIZE][DIM], overlaps[2][PAGE_SIZE][PAGE_SIZE + 1];
  __shared__ KeyChunk tile;
  constexpr int THREADS = 2 * DIM;
  const int key_head = blockIdx.x, chunk = blockIdx.y, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  signal_next_kernel();
  wait_for_earlier_kernels();
  x += (Offset)chunk * PAGE_SIZE * stride;
  const int page = pages[chunk];

#pragma unroll 1
  for (int i = threadIdx.x; i < (2 + GROUP) * DIM; i += THREADS) {
    const int channel = i < THREADS ? i / DIM * KEYS + key_head * DIM + i % DIM : 2 * KEYS + key_head * GROUP * DIM + i - THREADS;
    Convolution convolution = {parameters->taps[channel]};
    Eight halves[2];
#pragma unroll
    for (int t = 0; t < PAGE_SIZE; t++) halves[t / 8].at[t % 8] = to_float(x[t * stride + channel]);
#pragma unroll
    for (int t = 0; t < 3; t++)
      if (chunk || start) convolution.inputs[t] = chunk ? to_float(x[(t - 3) * stride + channel]) : cache[pages[-1]].log[PAGE_SIZE - 3 + t].inputs[channel];
#pragma unroll
    for (int t = 0; t < PAGE_SIZE; t++) {
      float& held = halves[t / 8].at[t % 8];
      if (page && t >= PAGE_SIZE - 3) cache[page].log[t].inputs[channel] = held;
      held = convolution.next(held);
      if (i < THREADS) planes[i / DIM][t][i % DIM] = held;
    }
    if (i >= THREADS) {
      uint4* to = chunks[chunk].heads[key_head * GROUP + i / DIM - 2].values[i % DIM];
      to[0] = halves[0].packed(), to[1] = halves[1].packed();
    }
  }
  __syncthreads();

  for (int i = warp; i < 2 * PAGE_SIZE; i += THREADS / 32) {
    const Spread vector = Spread::of(planes[i / PAGE_SIZE][i % PAGE_SIZE]);
    const float factor = vector.inverse_length() * (i < PAGE_SIZE ? rsqrtf(DIM) : 1);
    Element* to = (Element*)(i < PAGE_SIZE ? tile.queries : tile.keys)[i % PAGE_SIZE];
#pragma unroll
    for (int j = 0; j < DIM / 32; j++) to[32 * j + lane] = to_element(vector.at[j] * factor);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < sizeof(KeyChunk) / 16; i += THREADS) ((uint4*)&chunks[chunk].key_heads[key_head])[i] = ((const uint4*)&tile)[i];
  if (warp < 2) {  // keys with keys, and queries with keys
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < SLICES; i++) multiply(sums, load_square<false>(warp ? tile.queries : tile.keys, i), load_square<false>(tile.keys, i));
#pragma unroll
    for (int i = 0; i < 8; i++) overlaps[warp][lane / 4 + i % 4 / 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] = sums[i / 4][i % 4];
  }
  __syncthreads();

  // A lane takes one column of the solution, by forward substitution.
  for (int head = key_head * GROUP + warp; head < (key_head + 1) * GROUP; head += THREADS / 32) {
    const int column = lane % PAGE_SIZE;
    const Element* own = gates + (Offset)(chunk * PAGE_SIZE + column) * gate_stride;
    const float beta = sigmoid(to_float(own[head])), decay = parameters->decay_of(head).of(own[HEADS + head]);
    Ties& ties = chunks[chunk].heads[head].ties;
    float solved[PAGE_SIZE], since_column = 0, since_start = 1;  // all decayed up to the row at hand
#pragma unroll
    for (int t = 0; t < PAGE_SIZE; t++) {
      const float row_decay = __shfl_sync(ALL_LANES, decay, t);
      float sum = t == column;
#pragma unroll
      for (int s = 0; s < t; s++) sum -= overlaps[0][t][s] * (solved[s] *= row_decay);
      solved[t] = sum * __shfl_sync(ALL_LANES, beta, t);
      since_column = t == column ? 1 : since_column * row_decay, since_start *= t <= column ? row_decay : 1;
      (lane < PAGE_SIZE ? ties.solution : ties.reading)[t][column] = to_element(lane < PAGE_SIZE ? solved[t] : overlaps[1][t][column] * since_column);
    }
    (lane < PAGE_SIZE ? ties.since_start : ties.until_end)[column] = lane < PAGE_SIZE ? since_start : since_column;
  }
}

// A warp holds 16 values of one head's state. Everything is transposed, so that the state is the 16-row operand.
extern "C" __global__ void __launch_bounds__(32 * SCAN_WARPS) scan(
    const Chunk* chunks, int count, Page* cache, const int* pages, int start, Element* out) {
  DYNAMIC_SHARED(memory);
  Stage* ring = (Stage*)memory;
  const int head = blockIdx.x, warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_value = (blockIdx.y * SCAN_WARPS + warp) * 16;
  signal_next_kernel();
  wait_for_earlier_kernels();

  auto copy = [](auto& to, const void* from) {
#pragma unroll
    for (int first = 0; first < sizeof(to) / 16; first += 32 * SCAN_WARPS)
      if (const int i = first + threadIdx.x; i < sizeof(to) / 16) copy_async((uint4*)&to + i, (const uint4*)from + i, true);
  };
  auto fetch = [&](int chunk) {
    if (chunk < count) {
      Stage& stage = ring[chunk % STAGES];
      const HeadChunk& own = chunks[chunk].heads[head];
      copy(stage.own, &chunks[chunk].key_heads[head / GROUP]), copy(stage.ties, &own.ties), copy(stage.values, own.values[blockIdx.y * SCAN_WARPS * 16]);
    }
    commit_copies();
  };
  for (int chunk = 0; chunk < STAGES - 1; chunk++) fetch(chunk);

  float state[2 * SLICES][4] = {};
  auto for_each_pair = [&](int page, auto visit) {
#pragma unroll
    for (int i = 0; i < 4 * SLICES; i++) visit(*(float2*)&cache[page].state[head][first_value + lane / 4 + i % 2 * 8][i / 2 * 8 + lane % 4 * 2], &state[i / 2][i % 2 * 2]);
  };
  if (start) for_each_pair(pages[-1], [](float2 stored, float* held) { held[0] = stored.x, held[1] = stored.y; });

#pragma unroll 1
  for (int chunk = 0; chunk < count; chunk++) {
    const int page = pages[chunk];
    await_copies<STAGES - 2>();
    __syncthreads();
    fetch(chunk + STAGES - 1);
    const Stage& stage = ring[chunk % STAGES];
    auto token_of = [&](int i) { return i / 4 * 8 + lane % 4 * 2 + i % 2; };

    float unknown[2][4] = {}, answers[2][4] = {}, updates[2][4] = {};
#pragma unroll
    for (int i = 0; i < SLICES; i++) {
      const uint4 operand = as_operand(state[2 * i], state[2 * i + 1]);
      multiply(unknown, operand, load_square<false>(stage.own.keys, i)), multiply(answers, operand, load_square<false>(stage.own.queries, i));
    }
#pragma unroll
    for (int i = 0; i < 8; i++) {
      const float2 values = to_floats(stage.values[16 * warp + lane / 4 + i % 4 / 2 * 8][token_of(i) / 2]);
      const float decay = stage.ties.since_start[token_of(i)];
      unknown[i / 4][i % 4] = (i % 2 ? values.y : values.x) - decay * unknown[i / 4][i % 4], answers[i / 4][i % 4] *= decay;
    }
    multiply(updates, as_operand(unknown[0], unknown[1]), load_square<false>(stage.ties.solution, 0));
    multiply(answers, as_operand(updates[0], updates[1]), load_square<false>(stage.ties.reading, 0));
#pragma unroll
    for (int i = 0; i < 8; i++) updates[i / 4][i % 4] *= stage.ties.until_end[token_of(i)];
    const uint4 faded = as_operand(updates[0], updates[1]);
    const float decay = stage.ties.since_start[PAGE_SIZE - 1];
#pragma unroll
    for (int i = 0; i < 8 * SLICES; i++) state[i / 4][i % 4] *= decay;
#pragma unroll
    for (int i = 0; i < SLICES; i++) {
      const uint4 keys = load_square<true>(stage.own.keys, i);
      mma(state[2 * i], faded, keys.x, keys.y), mma(state[2 * i + 1], faded, keys.z, keys.w);
    }

    const uint4 results = as_operand(answers[0], answers[1]);
    Element* to = out + (Offset)(chunk * PAGE_SIZE + lane / 4) * VALUES + head * DIM + first_value + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; i++) *(unsigned*)(to + i / 2 * 8 * VALUES + i % 2 * 8) = transpose_matrix(word(results, i));
    if (page) for_each_pair(page, [](float2& stored, float* held) { stored = {held[0], held[1]}; });
  }
}

// A thread takes eight values, and `count` is whole warps. `z` must be aligned to 4 bytes.
extern "C" __global__ void finish(Offset count, const Element* z, int stride, const Parameters* parameters, float eps, uint4* out) {
  const Offset i = (Offset)blockIdx.x * blockDim.x + threadIdx.x;
  signal_next_kernel();
  wait_for_earlier_kernels();
  if (i >= count) return;
  const int first = i % (VALUES / 8) * 8;
  const unsigned* words = (const unsigned*)(z + i / (VALUES / 8) * stride + first);
  const Eight gate = Eight::of({words[0], words[1], words[2], words[3]});
  Eight answer = Eight::of(out[i]);
  const float factor = rsqrtf(across_lanes<1, DIM / 8>(answer.sum_of_squares(), Sum()) * (1.0f / DIM) + eps);
#pragma unroll
  for (int j = 0; j < 8; j++) answer.at[j] *= factor * parameters->norm[first % DIM + j] * activated<SILU>(gate.at[j]);
  out[i] = answer.packed();
}
