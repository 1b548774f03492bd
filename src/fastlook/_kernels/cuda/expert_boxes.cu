// Both grouped matmuls of 16-bit experts in one launch, on Hopper. A task is one tile of one job of routing.cu.
//
// Blocks draw tasks from a queue: every gate and up tile, then every down tile. Those are shorter, so blocks end
// together. One waits until its job's gates are written, which only running blocks can be holding up.
// `inner` has its rows in sorted order, and `out` has a row for each pair.
//
// Constants, beside those of routing.cuh: HIDDEN; WIDTH, of an expert; ACTIVATION.
#include <box_tiles.cuh>
#include <routing.cuh>

constexpr unsigned UP_TILES = ceil_div(WIDTH, 128), DOWN_TILES = ceil_div(HIDDEN, 256);

struct Matrices {
  TensorMap maps[2][2];  // gate and up, then down; the routed experts', then the shared one's
};

// As it is kept in `Shared::tasks`. The last has no rows.
struct Task {
  unsigned job, first, rows, tile;  // tiles of down count on from those of gate and up

  INLINE bool is_down() const { return tile >= UP_TILES; }
  INLINE unsigned steps() const { return is_down() ? ceil_div(WIDTH, 64) : ceil_div(HIDDEN, 64); }
  INLINE unsigned first_feature() const { return is_down() ? (tile - UP_TILES) * 256 : tile * 128; }
};

INLINE void fill_ring(Shared& shared, const uint4* x, const uint4* inner, const int* order, Job* jobs, Queue* queue, const Matrices& matrices) {
  const unsigned lane = threadIdx.x % 32, used = queue->jobs;
  auto draw = [&] { return lane == 0 ? atomicAdd(&queue->drawn, 1u) : 0; };
  auto free_place = [&](unsigned count) {
    await_opening(shared.emptied[count % STAGES], count / STAGES);
    return count % STAGES;
  };
  unsigned count = 0;
#pragma unroll 1
  for (unsigned number; (number = __shfl_sync(ALL_LANES, draw(), 0)) < used * (UP_TILES + DOWN_TILES);) {
    const bool is_down = number >= used * UP_TILES;
    const unsigned later = number - used * UP_TILES, index = is_down ? later / DOWN_TILES : number / UP_TILES;
    const Job job = jobs[index];
    const Task task = {index, job.first, job.rows, is_down ? UP_TILES + later % DOWN_TILES : number % UP_TILES};
    const unsigned octets = is_down ? WIDTH / 8 : HIDDEN / 8;
    unsigned starts[32] = {};  // of this lane's rows, in octets
#pragma unroll
    for (int i = 0; i < 32; i++)
      if (const unsigned row = 4 * i + lane / 8; row < task.rows) starts[i] = is_down ? job.first + row : order[job.first + row];
#pragma unroll
    for (int i = 0; i < 32; i++) starts[i] = (is_down ? starts[i] : starts[i] / SLOTS) * octets;
    if (is_down) await_count(&jobs[index].written, UP_TILES * WARPS);

    const TensorMap& map = matrices.maps[is_down][job.expert == EXPERTS];
    const unsigned feature = job.expert % EXPERTS * (is_down ? HIDDEN : 2 * WIDTH) + task.first_feature();
#pragma unroll 1
    for (unsigned step = 0; step < task.steps(); step++, count++) {
      const unsigned place = free_place(count), octet = 8 * step + lane % 8;
      Stage& stage = shared.ring[place];
      if (lane == 0) {
        (Task&)shared.tasks[place] = task;
        arrive_and_expect(shared.filled[place], sizeof(stage.weights));
        copy_box_once(stage.weights[0], map, feature, 64 * step, shared.filled[place]);
        copy_box_once(stage.weights[1], map, feature + (is_down ? 128 : WIDTH), 64 * step, shared.filled[place]);
      }
      const bool valid = (WIDTH % 64 == 0 && HIDDEN % 64 == 0) || octet < octets;
      const uint4* from = (is_down ? inner : x) + (valid ? octet : 0);
#pragma unroll
      for (int i = 0; i < 32; i++) {
        if (i % 4 == 0 && 4 * i >= task.rows) break;
        if (const unsigned row = 4 * i + lane / 8; row < task.rows) copy_async(&stage.x[row][lane % 8 ^ row % 8], from + starts[i], valid);
      }
      arrive_after_copies(shared.filled[place]);
    }
  }
  const unsigned place = free_place(count);
  if (lane == 0) shared.tasks[place] = {}, arrive_and_expect(shared.filled[place], 0);
  arrive_after_copies(shared.filled[place]);
  commit_copies(), await_copies<0>();
}

extern "C" __global__ void __launch_bounds__(32 * WARPS + 32, 1) expert_boxes(
    const uint4* x, uint4* inner, uint4* out, const int* order, Job* jobs, Queue* queue, const __grid_constant__ Matrices matrices) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)(memory + (-shared_address(memory) & 1023));
  const unsigned warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  signal_next_kernel();
  if (threadIdx.x < STAGES) set_up(shared.filled[threadIdx.x], 33), set_up(shared.emptied[threadIdx.x], WARPS);
  __syncthreads();
  wait_for_earlier_kernels();
  if (warp == WARPS) return fill_ring(shared, x, inner, order, jobs, queue, matrices);

  const unsigned ring = (shared_address(memory) + 1023) / 1024 * 1024;
  unsigned count = 0;
  auto await_stage = [&] { await_opening(shared.filled[count % STAGES], count / STAGES + 1); };
  auto give_back = [&] {
    __syncwarp();
    if (lane == 0) arrive_in_block(shared.emptied[count % STAGES], 0);
    count++;
  };
#pragma unroll 1
  while (true) {
    await_stage();
    const Task task = (Task&)shared.tasks[count % STAGES];
    if (!task.rows) return;
    if (warp / 4 * 64 >= task.rows) {
#pragma unroll 1
      for (unsigned step = 0; step < task.steps(); step++) await_stage(), give_back();
    } else {
      const unsigned own = 16 * warp + lane % 16, place = task.first + min(own, task.rows - 1);
      const unsigned row_of_lane = task.is_down() ? order[place] : place;
      float sums[32][4] = {};
      pin(sums);
#pragma unroll 1
      for (unsigned step = 0; step < task.steps(); step++) {
        await_stage();
        publish_copies();
        start_step(sums, ring + count % STAGES * (unsigned)sizeof(Stage), warp);
        finish_products();
        give_back();
      }
      pin(sums);
      auto write = [&](uint4* to, unsigned octets, unsigned feature, auto two) {
        write_rows(shared.results[warp], two, [&](int i, uint4 words) {
          const unsigned row = __shfl_sync(ALL_LANES, row_of_lane, 2 * i + lane / 16), octet = feature / 8 + lane % 16;
          if (16 * warp + 2 * i + lane / 16 < task.rows && octet < octets) to[(Offset)row * octets + octet] = words;
        });
      };
      if (16 * warp < task.rows && task.is_down()) {
#pragma unroll
        for (int box = 0; box < 2; box++)
          write(out, HIDDEN / 8, task.first_feature() + 128 * box, [&](int eight, int first) { return make_pair(sums[16 * box + eight][first], sums[16 * box + eight][first + 1]); });
      } else if (16 * warp < task.rows) {
        write(inner, WIDTH / 8, task.first_feature(), [&](int eight, int first) { return gated_pair(sums, eight, first); });
        __threadfence();
        __syncwarp();
      }
    }
    if (lane == 0 && !task.is_down()) atomicAdd(&jobs[task.job].written, 1u);
  }
}
