// Draws one token from each row of logits, as reference_sampling.py does, without sorting.
//
// Top-k and top-p each find their cut with two histograms of a token's "depth": how far its score is below
// the best, in fixed point. Integer sums make the cut the same on every run.
#include <common.cuh>

constexpr int THREADS = 1024, BINS = 2 * THREADS;
constexpr unsigned DEPTHS = BINS * BINS;
constexpr float DEPTHS_PER_NAT = DEPTHS / 32.0f;  // a token 32 nats down is never drawn

struct Settings {
  float temperature, top_p, min_p;
  int top_k;
  unsigned key_low, key_high;
};

INLINE unsigned scramble(unsigned x) {
  x = (x ^ x >> 16) * 0x21f0aaad;
  x = (x ^ x >> 15) * 0x735a2d97;
  return x ^ x >> 15;
}

INLINE float gumbel_noise(int token, const Settings& settings) {
  const float tail = (scramble(scramble(token ^ settings.key_low) ^ settings.key_high) + 0.5f) * 0x1p-32f;
  return -logf(-log1pf(-fminf(tail, 1 - 0x1p-24f)));
}

// Orders as the score does, with NaN above all and ties to the lower token.
INLINE Offset ranked(float score, int token) {
  const unsigned bits = score != score ? 0x7fffffff : __float_as_uint(score);
  return (Offset)(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~(unsigned)token;
}

INLINE float score_of(Offset rank) { return __uint_as_float(rank >> 63 ? rank >> 32 & 0x7fffffff : ~(unsigned)(rank >> 32)); }

template <int BATCH = 16, class Visit>
INLINE void for_each_logit(const float* logits, int vocab_size, Visit visit) {
  for (int first = threadIdx.x; first < vocab_size; first += BATCH * THREADS) {
    float loaded[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) loaded[i] = logits[min(first + i * THREADS, vocab_size - 1)];
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (first + i * THREADS < vocab_size) visit(loaded[i], first + i * THREADS);
  }
}

// The first bin at which the running sum reaches `goal`, from which it takes what lies before that bin.
INLINE unsigned crossing_bin(const unsigned (&bins)[BINS], unsigned& goal) {
  __shared__ unsigned warp_sums[32], found[2];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned even = bins[2 * threadIdx.x], both = even + bins[2 * threadIdx.x + 1];
  unsigned through = both;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const unsigned earlier = __shfl_up_sync(ALL_LANES, through, step);
    if (lane >= step) through += earlier;
  }
  if (lane == 31) warp_sums[warp] = through;
  if (threadIdx.x == 0) found[0] = BINS - 1, found[1] = 0;
  __syncthreads();
  const unsigned before = through - both + across_lanes(lane < warp ? warp_sums[lane] : 0, Sum());
  if (before < goal && goal <= before + both) {
    const bool is_odd = before + even < goal;
    found[0] = 2 * threadIdx.x + is_odd, found[1] = before + (is_odd ? even : 0);
  }
  __syncthreads();
  goal -= found[1];
  return found[0];
}

// One block would take several trips to memory for a row, so first each of many finds its part's best.
extern "C" __global__ void __launch_bounds__(THREADS) find_leaders(const float* logits, int vocab_size, int part_size, Offset* leaders) {
  signal_next_kernel();
  wait_for_earlier_kernels();
  const int first = blockIdx.y * part_size;
  Offset leader = 0;
  for_each_logit<4>(logits + (Offset)blockIdx.x * vocab_size + first, min(part_size, vocab_size - first),
                    [&](float logit, int token) { leader = Max()(leader, ranked(logit, first + token)); });
  leader = across_block(leader, Max(), 0ull);
  if (threadIdx.x == 0) leaders[blockIdx.x * gridDim.y + blockIdx.y] = leader;
}

extern "C" __global__ void __launch_bounds__(THREADS) sample(
    const float* logits, int vocab_size, const Offset* leaders, int parts, const Settings* all_settings, int* out) {
  __shared__ unsigned bins[BINS];
  signal_next_kernel();
  wait_for_earlier_kernels();
  logits += (Offset)blockIdx.x * vocab_size;
  const Settings settings = all_settings[blockIdx.x];

  Offset leader = across_lanes(leaders[blockIdx.x * parts + threadIdx.x % 32 % parts], Max());
  const int likeliest = ~(unsigned)leader;
  const float best = score_of(leader);
  const bool is_finite = fabsf(best) <= 3.4e38f;
  if (!is_finite || settings.temperature <= 0) {
    if (threadIdx.x == 0) out[blockIdx.x] = is_finite ? likeliest : -1;
    return;
  }

  const float sharpness = 1 / fmaxf(settings.temperature, 1e-30f);
  unsigned cut = DEPTHS - 1;  // the greatest depth that is kept
  auto for_each_kept = [&](auto visit) {
    for_each_logit(logits, vocab_size, [&](float logit, int token) {
      const float score = (logit - best) * sharpness;
      const unsigned depth = fminf(-score * DEPTHS_PER_NAT, DEPTHS);
      if (depth <= cut) visit(score, depth, token);
    });
  };
  auto cut_where_sum_reaches = [&](unsigned goal, auto weigh) {
    unsigned found = 0;
    for (int level = 0; level < 2; level++) {
      __syncthreads();
      bins[threadIdx.x] = bins[THREADS + threadIdx.x] = 0;
      __syncthreads();
      for_each_kept([&](float score, unsigned depth, int) {
        if (level == 0 || depth / BINS == found) atomicAdd(&bins[level ? depth % BINS : depth / BINS], weigh(score));
      });
      __syncthreads();
      found = found * BINS + crossing_bin(bins, goal);
    }
    cut = min(cut, found);
  };

  if (settings.top_k > 0) cut_where_sum_reaches(settings.top_k, [](float) { return 1u; });
  if (settings.top_p < 1) {
    float mass = 0;
    for_each_kept([&](float score, unsigned, int) { mass += __expf(score); });
    const float unit = 0x1p31f / across_block(mass, Sum(), 0.0f);
    cut_where_sum_reaches(fmaxf(settings.top_p * 0x1p31f, 1), [&](float score) { return (unsigned)(__expf(score) * unit + 0.5f); });
  }

  const float lowest_score = logf(settings.min_p);
  leader = 0;
  for_each_kept([&](float score, unsigned, int token) {
    if (score >= lowest_score) leader = Max()(leader, ranked(score + gumbel_noise(token, settings), token));
  });
  leader = across_block(leader, Max(), 0ull);
  if (threadIdx.x == 0) out[blockIdx.x] = ~(unsigned)leader;
}
