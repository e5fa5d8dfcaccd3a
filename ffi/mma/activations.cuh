// The experts' activations and their derivatives, as in jax_moe_comm/_parts/experts.py. Each keeps
// a NaN, and splits the derivative at a kink as JAX does.
#pragma once

#include "mma/problem.h"

namespace moe::mma {

// An activation's value, and its derivative by each projection.
struct Activated {
  float value;
  float slopes[kMostProjections];
};

MOE_INLINE float sigmoid(float x) {
  constexpr float kLog2E = 1.4426950408889634f;
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-kLog2E * x));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
  return result;
}

MOE_INLINE float min_or_nan(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

MOE_INLINE float max_or_nan(float a, float b) { return -min_or_nan(-a, -b); }

struct Swiglu {
  static constexpr int kProjections = 2;

  __device__ Activated operator()(float gate, float up) const {
    float share = sigmoid(gate), silu = gate * share;
    return {silu * up, {up * fmaf(silu, 1 - share, share), silu}};
  }
};

struct ClampedSwiglu {
  static constexpr int kProjections = 2;
  float limit;
  float alpha;

  __device__ Activated operator()(float raw_gate, float raw_up) const {
    float gate = min_or_nan(raw_gate, limit),
          up = max_or_nan(min_or_nan(raw_up, limit), -limit) + 1;
    float share = sigmoid(alpha * gate), gated = gate * share;
    return {gated * up,
            {up * fmaf(alpha * gated, 1 - share, share) * slope_of_clamp(raw_gate),
             gated * slope_of_clamp(fabsf(raw_up))}};
  }

  __device__ float slope_of_clamp(float x) const { return x < limit ? 1 : x == limit ? 0.5f : 0; }
};

struct SquaredRelu {
  static constexpr int kProjections = 1;

  __device__ Activated operator()(float up, float) const {
    float positive = max_or_nan(up, 0);
    return {positive * positive, {2 * positive, 0}};
  }
};

// Calls `use` with the activation's function, if there is one.
template <class Use>
MOE_INLINE void with_activation(const Activation& activation, Use use) {
  if (activation.kind == ActivationKind::kSwiglu) {
    use(Swiglu{});
  } else if (activation.kind == ActivationKind::kClampedSwiglu) {
    use(ClampedSwiglu{activation.limit, activation.alpha});
  } else if (activation.kind == ActivationKind::kSquaredRelu) {
    use(SquaredRelu{});
  }
}

}  // namespace moe::mma
