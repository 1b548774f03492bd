// What comes before and after the experts' matmuls. A pair is one slot of one row: row * SLOTS + slot.
// Constants, beside those of routing.cuh: HIDDEN, and JOB_ROWS, the most pairs in a job.
#include <routing.cuh>

constexpr int OCTETS = HIDDEN / 8, THREADS = 256, THREAD_OCTETS = ceil_div(OCTETS, THREADS), FEATURES = 4;

// For a few rows: the norm and the router's logits. A block takes FEATURES of them for one row.
extern "C" __global__ void __launch_bounds__(THREADS) router(
    const uint4* x, const uint4* weights, const uint4* router_gains, const uint4* norm_weight, float eps, uint4* normalized, float* logits) {
  DYNAMIC_SHARED(memory);
  auto& partial = *(float(*)[THREADS / 32][FEATURES + 1])memory;
  signal_next_kernel();
  auto for_each = [](auto visit) {
#pragma unroll
    for (int i = 0; i < THREAD_OCTETS; i++)
      if (const int octet = i * THREADS + threadIdx.x; octet < OCTETS) visit(i, octet);
  };
  uint4 held[THREAD_OCTETS][FEATURES], gains[THREAD_OCTETS], norm[THREAD_OCTETS], values[THREAD_OCTETS];
  for_each([&](int i, int octet) {
    gains[i] = load_early(router_gains + octet), norm[i] = load_early(norm_weight + octet);
#pragma unroll
    for (int f = 0; f < FEATURES; f++) held[i][f] = load_early(weights + (blockIdx.x * FEATURES + f) * OCTETS + octet);
  });
  wait_for_earlier_kernels();

  float sums[FEATURES + 1] = {};  // the last is of x's squares
  for_each([&](int i, int octet) { values[i] = x[blockIdx.y * OCTETS + octet]; });
  for_each([&](int i, int) {
    const Eight plain = Eight::of(values[i]), gained = plain.normalized(1, gains[i]);
    sums[FEATURES] += plain.sum_of_squares();
#pragma unroll
    for (int f = 0; f < FEATURES; f++) {
      const Eight row = Eight::of(held[i][f]);
#pragma unroll
      for (int j = 0; j < 8; j++) sums[f] += row.at[j] * gained.at[j];
    }
  });
#pragma unroll
  for (int f = 0; f <= FEATURES; f++) sums[f] = across_lanes(sums[f], Sum());
#pragma unroll
  for (int f = 0; f <= FEATURES; f++)
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32][f] = sums[f];
  __syncthreads();
  float squares = 0, sum = 0;
#pragma unroll
  for (int warp = 0; warp < THREADS / 32; warp++) squares += partial[warp][FEATURES], sum += partial[warp][threadIdx.x % FEATURES];
  const float factor = rsqrtf(squares * (1.0f / HIDDEN) + eps);
  if (threadIdx.x < FEATURES) logits[blockIdx.y * LOGITS + blockIdx.x * FEATURES + threadIdx.x] = sum * factor;
  if (blockIdx.x == 0)
    for_each([&](int i, int octet) { normalized[blockIdx.y * OCTETS + octet] = Eight::of(values[i]).normalized(factor, norm[i]).packed(); });
}

// A warp takes a row.
extern "C" __global__ void __launch_bounds__(THREADS) choose_experts(const float* logits, const float* scales, int rows, Choice* choices) {
  signal_next_kernel();
  wait_for_earlier_kernels();
  const int row = (blockIdx.x * THREADS + threadIdx.x) / 32, slot = threadIdx.x % 32;
  const Choice choice = choose<true>(logits + min(row, rows - 1) * LOGITS, scales);
  if (row < rows && slot < SLOTS) choices[row * SLOTS + slot] = choice;
}

// One block sorts the pairs by expert, and cuts each expert's into jobs. Spare jobs have no pairs.
// The order within an expert varies from run to run, and no pair's result depends on it.
extern "C" __global__ void __launch_bounds__(1024) group_pairs(const Choice* choices, int pairs, int* order, Job* jobs, int most_jobs, Queue* queue) {
  constexpr int LANE_SHARE = ceil_div(EXPERTS + 1, 32);
  __shared__ unsigned counts[32 * LANE_SHARE], first_pairs[32 * LANE_SHARE], first_jobs[32 * LANE_SHARE], used_jobs;
  signal_next_kernel();
  for (int expert = threadIdx.x; expert < 32 * LANE_SHARE; expert += blockDim.x) counts[expert] = 0;
  __syncthreads();
  wait_for_earlier_kernels();
#pragma unroll 4
  for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) atomicAdd(&counts[choices[pair].expert], 1u);
  __syncthreads();
  if (const int lane = threadIdx.x; lane < 32) {
    const int first = lane * LANE_SHARE;
    unsigned pair = 0, job = 0;
    for (int i = first; i < first + LANE_SHARE; i++) pair += counts[i], job += ceil_div(counts[i], JOB_ROWS);
#pragma unroll
    for (int by = 1; by < 32; by *= 2) {
      const unsigned pairs_before = __shfl_up_sync(ALL_LANES, pair, by), jobs_before = __shfl_up_sync(ALL_LANES, job, by);
      if (lane >= by) pair += pairs_before, job += jobs_before;
    }
    if (lane == 31) used_jobs = job, *queue = {job, 0};
    for (int i = first + LANE_SHARE - 1; i >= first; i--)
      first_pairs[i] = pair -= counts[i], first_jobs[i] = job -= ceil_div(counts[i], JOB_ROWS);
  }
  __syncthreads();
  for (unsigned expert = threadIdx.x; expert <= EXPERTS; expert += blockDim.x)
#pragma unroll 1
    for (unsigned done = 0, count = counts[expert]; done < count; done += JOB_ROWS)
      jobs[first_jobs[expert] + done / JOB_ROWS] = {expert, first_pairs[expert] + done, min(count - done, (unsigned)JOB_ROWS), 0};
  for (int job = used_jobs + threadIdx.x; job < most_jobs; job += blockDim.x) jobs[job] = {};
  __syncthreads();
#pragma unroll 4
  for (int pair = threadIdx.x; pair < pairs; pair += blockDim.x) order[atomicAdd(&first_pairs[choices[pair].expert], 1u)] = pair;
}

// Adds each row's results to the residual, always in the same order. A thread takes an octet.
extern "C" __global__ void __launch_bounds__(THREADS) combine(
    const uint4* results, const Choice* choices, const float* logits, const uint4* apart, const uint4* residual, uint4* out) {
  signal_next_kernel();
  wait_for_earlier_kernels();
  const Offset row = blockIdx.x, octet = blockIdx.y * THREADS + threadIdx.x;
  if (octet >= OCTETS) return;
  Eight sum = Eight::of(residual ? residual[row * OCTETS + octet] : uint4{});
  auto add = [&](uint4 words, float weight) {
    const Eight part = Eight::of(words);
#pragma unroll
    for (int j = 0; j < 8; j++) sum.at[j] += weight * part.at[j];
  };
#pragma unroll
  for (int slot = 0; slot < SLOTS; slot++) add(results[(row * SLOTS + slot) * OCTETS + octet], choices[row * SLOTS + slot].weight);
  if (SHARED == SHARED_APART) add(apart[row * OCTETS + octet], sigmoid(logits[row * LOGITS + EXPERTS]));
  out[row * OCTETS + octet] = sum.packed();
}
