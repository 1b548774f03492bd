// What the kernels of a gated delta net share. `GatedDelta` in types.py has the rule and the layouts.
// Constants: KEY_HEADS, HEADS, DIM (32, 64 or 128).
#pragma once
#include <common.cuh>

constexpr int KEYS = KEY_HEADS * DIM, VALUES = HEADS * DIM, CHANNELS = 2 * KEYS + VALUES, GROUP = HEADS / KEY_HEADS;

// A row of `gates` has each head's b, then each head's a.
struct Decay {
  float rate, bias;

  INLINE float of(Element a) const {
    const float x = to_float(a) + bias;
    return __expf(rate * (x > 20 ? x : log1pf(__expf(x))));
  }
};

struct Parameters {
  float4 taps[CHANNELS];
  float norm[DIM], rates[HEADS], biases[HEADS];

  INLINE Decay decay_of(int head) const { return {rates[head], biases[head]}; }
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
