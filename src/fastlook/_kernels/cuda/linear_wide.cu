// Up to 128 rows times a quantized matrix, on Hopper's warpgroup products.
//
// Weights stream through the warps' rings as in linear.cu, and are scaled in registers. All warps of a block are
// at the same step, so that one copy of that step of x serves them all.
//
// Constants, beside those of epilogue.cuh and stage.cuh: ROWS, the most rows of x; STAGES, the rings' depth.
#include <hopper.cuh>
#include <ring.cuh>
#include <wide_sums.cuh>

constexpr int PANELS = STEP_COLUMNS / 64, BUFFERS = STAGES + 1;
typedef uint4 Patch[8][8];  // 8 rows of 64 columns, laid out as hopper.cuh says

struct Shared {
  Patch x[BUFFERS][PANELS * EIGHTS];
  Stage rings[WARPS][STAGES];
};
static_assert(sizeof(Shared) + 1024 == SHARED_BYTES && WARPS_K == 1 && WARPS % 4 == 0, "wide_tiling.py must mirror Shared");

// Calls `visit` with each patch of a step that this warp brings in, and its first row and octet.
template <class Visit>
INLINE void for_own_patches(int warp, int rows, Visit visit) {
#pragma unroll
  for (int first = 0; first < PANELS * EIGHTS; first += WARPS)
    if (const unsigned nth = first + warp; nth < PANELS * EIGHTS && nth % EIGHTS * 8 < rows) visit(nth, nth % EIGHTS * 8, nth / EIGHTS * 8);
}

// A lane holds the weights of eight neighbouring columns, and the tensor cores expect four pairs that lie eight
// apart. Moving x's columns to match is cheaper than moving the weights.
INLINE void reorder(Patch& patch) {
  const unsigned lane = threadIdx.x % 32;
  uint4 runs[2];  // odd rows take them in the other order, against bank conflicts
#pragma unroll
  for (int run = 0; run < 2; run++) runs[run] = load_matrices<false>(&patch[lane % 8][octet_column(lane / 8, run ^ lane % 2) / 8 ^ lane % 8]);
  __syncwarp();
#pragma unroll
  for (int run = 0; run < 2; run++) patch[lane / 4][(4 * (run ^ lane / 4 % 2) + lane % 4) ^ lane / 4] = runs[run];
}

// Small fp8 scales would lose their bits in fp16.
constexpr float GAIN = FORMAT == GROUPED_FP8 && !BF16 ? 256 : 1;

// Turns what `decode` gives into weights. Integers are centred first, which is exact.
struct Scaling {
  unsigned scale, offset;

  INLINE explicit Scaling(unsigned stored) {
    const float2 scale_zero = scale_and_zero(stored);
    const float shift = HAS_ZEROS ? ((FORMAT == INT4 ? 8 : 128) - scale_zero.y) * scale_zero.x : 0;
    scale = make_pair(GAIN * scale_zero.x, GAIN * scale_zero.x), offset = make_pair(shift, shift);
  }

  INLINE unsigned operator()(unsigned pair) const {
    if (FORMAT == INT4) pair = pair_fma(pair, ONES, BF16 ? 0xc308c308 : 0xe408e408);
    if (FORMAT == INT8 && !BF16) pair = pair_fma(pair, ONES, 0xe480e480);
    return SCALES_SUMS ? pair_fma(pair, scale, offset) : pair;
  }
};

// Calls `meanwhile` once the tensor cores have work, and returns while they still do.
template <class Work>
INLINE void multiply(float (&sums)[EIGHTS][4], const Fragment& weights, unsigned x, Work meanwhile) {
#pragma unroll
  for (int run = 0; run < 2 * OCTETS; run++) {
    uint4 a[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      auto pair = [&](int half, int nth) {
        const unsigned stored = weights.scales[half].at[run * 32 / SPAN];
        return Scaling(stored)(decode(weights.bytes[run / OCTETS][half], run % OCTETS, 2 * i + nth, stored));
      };
      a[i] = {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
    }
    pin(a);
    begin_products();
#pragma unroll
    for (int i = 0; i < 2; i++) {
      const int slice = 2 * run + i;
      product_from_registers<ROWS, false>(sums, a[i], x, slice / 4 * ROWS * 128 + slice % 4 * 32);
    }
    finish_products<1>();
    if (run == 0) meanwhile();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) linear_wide(
    const uint4* x, int rows, const Byte* weights, const unsigned* scales, const Element* bias, void* out,
    const uint4*, float, float4* mailboxes, const float2* table, const int* slots, Element* cache) {
  DYNAMIC_SHARED(memory);
  Shared& shared = *(Shared*)(memory + (-shared_address(memory) & 1023));
  const unsigned warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  Reader reader = {shared.rings[warp], {weights, scales}, warp};
  auto fetch_x = [&](unsigned count) {
    if (const Place place = Place::of(0, count); place.exists())
      for_own_patches(warp, rows, [&](int nth, int first_row, int first_octet) {
        const int octet = (first_step() + place.step) * (STEP_COLUMNS / 8) + first_octet + lane % 8;
        const bool valid = K % STEP_COLUMNS == 0 || octet < K / 8;
#pragma unroll
        for (int i = 0; i < 2; i++) {
          const int row = 4 * i + lane / 8;
          copy_async(&shared.x[count % BUFFERS][nth][row][lane % 8 ^ row], x + (min(first_row + row, rows - 1) * (K / 8) + (valid ? octet : 0)), valid);
        }
      });
  };
  auto prepare = [&](unsigned count) {
    const Fragment fragment = reader.take();
    for_own_patches(warp, rows, [&](int nth, int, int) { reorder(shared.x[count % BUFFERS][nth]); });
    publish_copies();
    return fragment;
  };
  signal_next_kernel();
  reader.fill();
  wait_for_earlier_kernels();
#pragma unroll
  for (int stage = 0; stage < STAGES; stage++) fetch_x(stage), commit_copies();
  Fragment fragment = prepare(0);

#pragma unroll 1
  for (unsigned round = 0, count = 0; tile_of(round, 0) < TILES; round++) {
    float sums[EIGHTS][4] = {};
    pin(sums);
#pragma unroll 1
    for (unsigned turn = 0; turn < PART_STEPS && Place::of(0, round, turn).has_columns(); turn++, count++) {
      __syncthreads();  // this step of x is whole, and the last one's buffer is free
      multiply(sums, fragment, shared_address(shared.x[count % BUFFERS]), [&] { fetch_x(count + STAGES), reader.refill(); });
      if (SPLITS > 1 && turn == max(PART_STEPS - STAGES, 0) && tile_of(round, warp) < TILES)  // or a poll would wait for memory
        prefetch(mailboxes + (tile_of(round, warp) * SPLITS + blockIdx.x % SPLITS) * (EIGHTS * 32), EIGHTS * 512);
      fragment = prepare(count + 1);
      await_products();
      pin(sums);
    }
    finish_tile(tile_of(round, warp), sums, GAIN, rows, {scales, bias, out, mailboxes, table, slots, cache});
  }
}
