// What the kernels of a gated delta net share. `GatedDelta` in types.py has the rule and the layouts.
// Constants: KEY_HEADS, HEADS, DIM (32, 64 or 128).
#pragma once
#include <common.cuh>

constexpr int KEYS = KEY_HEADS * DIM, VALUES = HEADS * DIM, CHANNELS = 2 * KEYS + VALUES, GROUP = HEADS / KEY_HEADS;

struct Parameters {
  float4 taps[CHANNELS];
  float norm[DIM], rates[HEADS], biases[HEADS];

  // A row of `gates` has each head's b, then each head's a.
  INLINE float log_decay(const Element* gates, int head) const {
    const float a = to_float(gates[HEADS + head]) + biases[head];
    return rates[head] * (a > 20 ? a : log1pf(__expf(a)));
  }
};

struct alignas(16) Record {
  float inputs[CHANNELS], keys[KEYS], updates[VALUES], decays[HEADS];
};

struct Page {
  float state[HEADS][DIM][DIM];  // [value][key], after the page's last token
  Record log[PAGE_SIZE];
};

// One channel's causal convolution, a token at a time.
struct Convolution {
  float4 taps;
  float inputs[3] = {};  // oldest first

  INLINE float next(float input) {
    const float sum = taps.x * inputs[0] + taps.y * inputs[1] + taps.z * inputs[2] + taps.w * input;
    inputs[0] = inputs[1], inputs[1] = inputs[2], inputs[2] = input;
    return activated<SILU>(sum);
  }
};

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
