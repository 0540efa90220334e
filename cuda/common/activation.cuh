// Activations and their gradients. Comparisons are written so that NaN goes the way it goes in
// PyTorch, which rules out fmaxf and fminf.
#pragma once

#include "common/vector.cuh"

enum class Activation : unsigned long long {
  none,
  relu,
  relu6,
  leaky_relu,
  silu,
  gelu,
  gelu_tanh,
  tanh,
  sigmoid,
  hardswish,
  mish,
  hardsigmoid,
  quick_gelu
};

// A leaky ReLU with a slope of its own has that float's bits in its upper half, and a flag.
constexpr Activation with_option(Activation kind, unsigned long long bits) {
  return Activation(bits << 32 | 1u << 31 | unsigned(kind));
}
constexpr bool is_leaky(Activation kind) {
  return Activation(unsigned(kind) & ~(1u << 31)) == Activation::leaky_relu;
}
template <Activation kind>
__device__ float leak() {
  constexpr unsigned bits = static_cast<unsigned long long>(kind) >> 32;
  return kind == Activation::leaky_relu ? 0.01f : __uint_as_float(bits);
}

constexpr float quick_gelu_factor = 1.702f;
// gelu_tanh(x) = x * sigmoid(x * (gelu_linear + gelu_cubic * x^2))
constexpr float gelu_linear = 1.59576912f;
constexpr float gelu_cubic = 0.0713548163f;

// As good, and as short, as `reciprocal`.
__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Good to 11 bits, in one instruction.
__device__ inline float rough_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float exponential(float x) { return power_of_two(x * 1.44269504f); }

// The normal distribution function, within 1e-7, in half the instructions of erff. The polynomial
// is a minimax fit to log2 of the lower tail, weighted by that tail, and falls all the way.
__device__ inline float normal_share_below(float x) {
  constexpr float terms[] = {-1.25219935e-6f, 2.13336934e-5f, -1.05497456e-4f,
                             -3.17470491e-4f, 7.27696856e-3f, -5.26254848e-2f,
                             -0.459172875f,   -1.15110826f,   -1.f};
  float exponent = terms[0];
#pragma unroll
  for (int i = 1; i < 9; ++i) exponent = exponent * fabsf(x) + terms[i];
  const float tail = power_of_two(exponent);
  return x < 0.f ? tail : 1.f - tail;
}

__device__ inline float sigmoid(float x) { return reciprocal(1.f + exponential(-x)); }

// The sigmoid, and its slope in a form that does not cancel where the sigmoid is near 1.
__device__ inline float2 sigmoid_and_slope(float x) {
  const float decay = exponential(-fabsf(x)), upper = reciprocal(1.f + decay),
              lower = decay * upper;
  return {x < 0.f ? lower : upper, lower * upper};
}

// tanh(softplus(x)) and its slope, from one exponential. From 20 on, they are 1 and 0.
__device__ inline float2 mish_gate_and_slope(float x) {
  const float rise = exponential(x > 20.f ? 20.f : x), grown = rise * (rise + 2.f),
              share = reciprocal(grown + 2.f);
  return {grown * share, x > 20.f ? 0.f : 4.f * rise * share * (rise + 1.f) * share};
}

template <Activation kind>
__device__ float activate(float x) {
  using A = Activation;
  if constexpr (kind == A::relu) return x < 0.f ? 0.f : x;
  if constexpr (kind == A::relu6) return x < 0.f ? 0.f : x > 6.f ? 6.f : x;
  if constexpr (is_leaky(kind)) return x > 0.f ? x : x * leak<kind>();
  if constexpr (kind == A::silu) return x * sigmoid(x);
  if constexpr (kind == A::gelu) return x * normal_share_below(x);
  if constexpr (kind == A::gelu_tanh) return x * sigmoid(x * (gelu_linear + gelu_cubic * x * x));
  if constexpr (kind == A::tanh) return tanhf(x);
  if constexpr (kind == A::sigmoid) return sigmoid(x);
  if constexpr (kind == A::hardswish) return x * __saturatef((x + 3.f) * (1.f / 6.f));
  if constexpr (kind == A::mish) return x * mish_gate_and_slope(x).x;
  if constexpr (kind == A::hardsigmoid) return activate<A::relu6>(x + 3.f) * (1.f / 6.f);
  if constexpr (kind == A::quick_gelu) return x * sigmoid(quick_gelu_factor * x);
  return x;
}

// For values that will be rounded to T. SiLU's two special functions bound a 16-bit kernel; with
// the hardware's tanh it needs one. That is as good as bfloat16 until 1 + tanh begins to cancel.
template <Activation kind, class T, int size>
__device__ void activate_all(float (&values)[size]) {
  if constexpr (kind == Activation::silu && same_type<T, bfloat16> && size > 2) {
    float lowest = values[0];
#pragma unroll
    for (int i = 1; i < size; ++i) lowest = fminf(lowest, values[i]);
    if (lowest > -5.f) {
#pragma unroll
      for (int i = 0; i < size; ++i) {
        const float half = 0.5f * values[i];
        values[i] = half * rough_tanh(half) + half;
      }
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < size; ++i) values[i] = activate<kind>(values[i]);
}

// The ReLU family's gradient needs one bit: whether the slope is 1. The answer is the same for
// the activation's input and for its output.
template <Activation kind>
__device__ bool is_open(float x) {
  if constexpr (kind == Activation::relu6) return !(x <= 0.f || x >= 6.f);
  if constexpr (is_leaky(kind)) return x > 0.f;
  return !(x <= 0.f);
}

template <Activation kind>
__device__ float gate(bool open, float gradient) {
  return open ? gradient : is_leaky(kind) ? gradient * leak<kind>() : 0.f;
}

// The gradient at the activation's input `x`, from the gradient at its output.
template <Activation kind>
__device__ float backpropagate(float x, float gradient) {
  using A = Activation;
  if constexpr (kind == A::relu || kind == A::relu6 || is_leaky(kind)) {
    return gate<kind>(is_open<kind>(x), gradient);
  } else if constexpr (kind == A::silu) {
    const float s = sigmoid(x);
    return gradient * s * (1.f + x * (1.f - s));
  } else if constexpr (kind == A::gelu) {
    const float density = power_of_two(-0.72134752f * x * x - 1.32574806f);
    return gradient * (normal_share_below(x) + x * density);
  } else if constexpr (kind == A::gelu_tanh) {
    const float2 s = sigmoid_and_slope(x * (gelu_linear + gelu_cubic * x * x));
    return gradient * (s.x + x * s.y * (gelu_linear + 3.f * gelu_cubic * x * x));
  } else if constexpr (kind == A::tanh) {
    return gradient * 4.f * sigmoid_and_slope(2.f * x).y;
  } else if constexpr (kind == A::sigmoid) {
    return gradient * sigmoid_and_slope(x).y;
  } else if constexpr (kind == A::hardswish) {
    return x <= -3.f ? 0.f : x < 3.f ? gradient * (x * (1.f / 3.f) + 0.5f) : gradient;
  } else if constexpr (kind == A::mish) {
    const float2 s = mish_gate_and_slope(x);
    return gradient * (s.x + x * s.y);
  } else if constexpr (kind == A::hardsigmoid) {
    return x > -3.f && x < 3.f ? gradient * (1.f / 6.f) : 0.f;
  } else if constexpr (kind == A::quick_gelu) {
    return backpropagate<A::silu>(quick_gelu_factor * x, gradient);
  } else {
    return gradient;
  }
}
