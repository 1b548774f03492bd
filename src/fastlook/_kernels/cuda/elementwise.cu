// Small kernels in which each thread does one thing. Each replaces several PyTorch launches.
#include <fp8_cache.cuh>

INLINE Offset begin_thread() {
  signal_next_kernel();
  wait_for_earlier_kernels();
  return (Offset)blockIdx.x * blockDim.x + threadIdx.x;
}

// These two stand in for the copy engine, which takes longer to start than a few words take to move.
struct Words {
  int at[640];
};
extern "C" __global__ void write_words(Offset count, int* out, const __grid_constant__ Words words) {
  const Offset i = begin_thread();
  if (i < count) out[i] = words.at[i];
}

extern "C" __global__ void copy_words(Offset count, const int* from, int* out) {
  const Offset i = begin_thread();
  if (i < count) out[i] = from[i];
}

extern "C" __global__ void accept(Offset count, const int* sampled, const int* drafts, int* accepted) {
  const Offset i = begin_thread();
  if (i >= count) return;
  int kept = 0;
  while (sampled[i + kept] == drafts[i + kept]) kept++;
  accepted[i] = kept;
}

// Does not signal: attention reads lengths before its wait, so nothing may start until this has ended.
extern "C" __global__ void rebase(Offset count, const int* moves, const int* accepted, int* fields, int field_stride,
                                  const int* page_tables, int groups, int group_stride, int table_stride) {
  enum { TOKENS, POSITIONS, LENGTHS = 4, CACHED, TABLES, AHEAD, SLOTS };  // as in types.py
  wait_for_earlier_kernels();
  const Offset i = (Offset)blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= count) return;
  auto field = [&](int which) -> int& { return fields[which * field_stride + moves[3 * i]]; };
  const int kept = accepted[moves[3 * i + 1]];
  if (field(TOKENS) < 0 && field(LENGTHS) == field(CACHED) + 1) field(TOKENS) -= kept;
  for (int which = POSITIONS; which < TABLES; which++) field(which) -= moves[3 * i + 2] - kept;
  const int place = field(LENGTHS) - 1;
  const int* page = page_tables + (Offset)field(TABLES) * table_stride + place / PAGE_SIZE;
  for (int group = 0; group < groups; group++) field(SLOTS + group) = page[(Offset)group * group_stride] * PAGE_SIZE + place % PAGE_SIZE;
  __threadfence();
}

extern "C" __global__ void embed(Offset count, int* tokens, const int* sampled, const uint4* table, int octets, float scale, uint4* out) {
  const Offset i = begin_thread();
  if (i >= count) return;
  int token = tokens[i / octets];
  if (token < 0) tokens[i / octets] = token = max(sampled[-1 - token], 0);  // others may read either value
  Eight values = Eight::of(table[(Offset)token * octets + i % octets]);
#pragma unroll
  for (int j = 0; j < 8; j++) values.at[j] *= scale;
  out[i] = values.packed();
}

extern "C" __global__ void cap_logits(Offset count, float* logits, float cap) {
  const Offset i = begin_thread();
  if (i < count) logits[i] = cap * tanhf(logits[i] / cap);
}

extern "C" __global__ void rotary_table(Offset count, const int* positions, int axis_stride, const float* frequencies,
                                        const int* axes, int pairs, float gain, float2* out) {
  const Offset i = begin_thread();
  if (i >= count) return;
  const int pair = (unsigned)i % pairs;
  const float angle = positions[axes[pair] * axis_stride + (unsigned)i / pairs] * frequencies[pair];
  out[i] = {cosf(angle) * gain, sinf(angle) * gain};
}

extern "C" __global__ void quick_gelu(Offset count, uint4* x) {
  const Offset i = begin_thread();
  if (i >= count) return;
  Eight values = Eight::of(x[i]);
#pragma unroll
  for (int j = 0; j < 8; j++) values.at[j] = activated<QUICK_GELU>(values.at[j]);
  x[i] = values.packed();
}

extern "C" __global__ void gate_heads(Offset count, uint4* x, const uint4* gates, int heads, int octets, int row_stride, int head_stride) {
  const Offset i = begin_thread();
  if (i >= count) return;
  const unsigned head = (unsigned)i / octets;
  const Eight gate = Eight::of(gates[(Offset)(head / heads) * row_stride + head % heads * head_stride + (unsigned)i % octets]);
  Eight values = Eight::of(x[i]);
#pragma unroll
  for (int j = 0; j < 8; j++) values.at[j] *= sigmoid(gate.at[j]);
  x[i] = values.packed();
}

extern "C" __global__ void mask_logits(Offset count, float* logits, int vocab_size, const unsigned* allowed) {
  const Offset i = begin_thread();
  if (i >= count) return;
  const unsigned row = (unsigned)i / vocab_size, token = (unsigned)i % vocab_size;
  if (!(allowed[row * ceil_div(vocab_size, 32) + token / 32] >> token % 32 & 1)) logits[i] = __uint_as_float(0xff800000);
}

// One pass of Pillow's resize over [outer, length, inner]. A row of `taps` is a first index, then weights.
extern "C" __global__ void resample(Offset count, const Byte* pixels, int length, int new_length, int inner,
                                    const int* taps, int tap_count, Byte* out) {
  const Offset i = begin_thread();
  if (i >= count) return;
  const unsigned line = (unsigned)i / inner;
  taps += line % new_length * (tap_count + 1);
  pixels += (Offset)(line / new_length) * length * inner + (unsigned)i % inner;
  int sum = 1 << 21;
  for (int tap = 0; tap < tap_count; tap++) sum += taps[1 + tap] * pixels[min(taps[0] + tap, length - 1) * inner];
  out[i] = min(max(sum >> 22, 0), 255);
}

// Reads 64 bytes a thread as fast as the device can. The store keeps the compiler from dropping the loads.
extern "C" __global__ void read_through(Offset count, const uint4* data, unsigned* found) {
  const Offset i = begin_thread();
  if (i >= count) return;
  unsigned mixed = 0;
#pragma unroll
  for (int j = 0; j < 4; j++) {
    const uint4 words = data[(i - threadIdx.x) * 4 + j * blockDim.x + threadIdx.x];
    mixed ^= words.x ^ words.y ^ words.z ^ words.w;
  }
  if (mixed == 0x9e3779b9) *found = mixed;
}

// Copies a sequence's fp8 pages, from its `first` on, to a cache of the model's dtype, and fills that one's table.
extern "C" __global__ void widen_pages(Offset count, const Byte* cache, const int* pages, int first, int kv_heads, int head_dim, uint4* out, int* table) {
  const Offset i = begin_thread();
  if (i >= count) return;
  const unsigned octets = PAGE_SIZE * head_dim / 8, octet = (unsigned)i % octets, head = (unsigned)i / octets, page = head / (2 * kv_heads);
  const Byte* from = cache + fp8_offset(pages[first + page], 0, head % (2 * kv_heads), kv_heads, head_dim);
  const uint2 codes = ((const uint2*)from)[octet];
  const float scale = READ_GAIN * ((const float*)(from + PAGE_SIZE * head_dim))[8 * octet / head_dim];
  Eight values = Eight::of({from_codes<0, 1>(codes.x), from_codes<2, 3>(codes.x), from_codes<0, 1>(codes.y), from_codes<2, 3>(codes.y)});
#pragma unroll
  for (int k = 0; k < 8; k++) values.at[k] *= scale;
  out[i] = values.packed();
  if (octet == 0 && head % (2 * kv_heads) == 0) table[first + page] = page;
}
