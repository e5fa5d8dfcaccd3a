// The experts' activations and their derivatives, as in jax_moe_comm/_parts/experts.py. Each keeps
// a NaN, and splits the derivative at a kink as JAX does.
#pragma once

#include "mma/activation.h"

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

// That of min(x, limit).
MOE_INLINE float slope_of_clamp(float x, float limit) {
  return x < limit ? 1 : x == limit ? 0.5f : 0;
}
MOE_INLINE float clip_or_nan(float x, float limit) {
  return max_or_nan(min_or_nan(x, limit), -limit);
}

struct ClampedSwiglu {
  static constexpr int kProjections = 2;
  float limit;
  float alpha;
  float offset;

  __device__ Activated operator()(float raw_gate, float raw_up) const {
    float gate = min_or_nan(raw_gate, limit), up = clip_or_nan(raw_up, limit) + offset;
    float share = sigmoid(alpha * gate), gated = gate * share;
    return {gated * up,
            {up * fmaf(alpha * gated, 1 - share, share) * slope_of_clamp(raw_gate, limit),
             gated * slope_of_clamp(fabsf(raw_up), limit)}};
  }
};

// The rarer kinds share this one form, since each form adds about 1000 instructions to a kernel.
struct PolynomialGlu {
  static constexpr int kProjections = 2;
  const GatePolynomial& form;

  __device__ Activated operator()(float gate, float raw_up) const {
    float square = fminf(gate * gate, GatePolynomial::kLargestSquare);
    float factor = form.coefficients[GatePolynomial::kDegree], slope_of_factor = 0;
#pragma unroll
    for (int i = GatePolynomial::kDegree - 1; i >= 0; --i) {
      slope_of_factor = fmaf(slope_of_factor, square, factor);
      factor = fmaf(factor, square, form.coefficients[i]);
    }
    float share = sigmoid(gate * factor), raw_gated = gate * share;
    float slope = fmaf(raw_gated * (1 - share), fmaf(2 * square, slope_of_factor, factor), share);
    float gated = min_or_nan(raw_gated, form.limit), up = clip_or_nan(raw_up, form.limit);
    return {gated * up,
            {up * slope * slope_of_clamp(raw_gated, form.limit),
             gated * slope_of_clamp(fabsf(raw_up), form.limit)}};
  }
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
MOE_INLINE void with_activation(const KernelActivation& activation, Use use) {
  using Kind = ActivationKind;
  Kind kind = activation.kind;
  if (kind == Kind::kSwiglu) {
    use(Swiglu{});
  } else if (kind == Kind::kClampedSwiglu || kind == Kind::kLimitedSwiglu) {
    use(ClampedSwiglu{activation.limit, activation.alpha, float(kind == Kind::kClampedSwiglu)});
  } else if (kind == Kind::kSquaredRelu) {
    use(SquaredRelu{});
  } else if (kind != Kind::kNone) {
    use(PolynomialGlu{activation.polynomial});
  }
}

}  // namespace moe::mma
