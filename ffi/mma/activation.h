// An activation as the kernels take it. activations.cuh has the arithmetic.
#pragma once

#include <cmath>

#include "mma/calls.h"

namespace moe::mma {

// An activation that is `min(g * sigmoid(g * p(g * g)), limit) * clip(up, -limit, limit)`, where p
// is a polynomial, which stays constant from kLargestSquare on.
struct GatePolynomial {
  static constexpr int kDegree = 6;
  static constexpr float kLargestSquare = 36;
  float coefficients[kDegree + 1];  // From the constant one up.
  float limit;
};

inline GatePolynomial gate_polynomial(const Activation& activation) {
  // A minimax fit to the logit of the normal distribution function. GELU is then off by under 1e-7,
  // and its derivative by 4e-7.
  if (activation.kind == ActivationKind::kGeglu) {
    return {{1.595769f, 7.2667823e-2f, -6.5909493e-5f, -1.1055589e-4f, 7.9462276e-6f,
             -2.6729381e-7f, 3.6187282e-9f},
            INFINITY};
  }
  constexpr float kRootOf8OverPi = 1.5957691f;  // (1 + tanh(x)) / 2 is sigmoid(2 x).
  if (activation.kind == ActivationKind::kTanhGeglu)
    return {{kRootOf8OverPi, 0.044715f * kRootOf8OverPi}, INFINITY};
  return {{1}, activation.limit};
}

struct KernelActivation : Activation {
  KernelActivation() = default;
  KernelActivation(const Activation& activation)
      : Activation(activation), polynomial(gate_polynomial(activation)) {}

  GatePolynomial polynomial;
};

}  // namespace moe::mma
