// What the rows of hybridops/_ops/pointwise/functions.py call. NaN goes the way it goes in PyTorch.
#pragma once

#include "common/activation.cuh"

using float32 = float;

template <class T>
constexpr bool is_narrow = same_type<T, bfloat16> || same_type<T, float16>;

template <class T, bool = is_narrow<T>>
struct Holder {
  using Type = T;
};
template <class T>
struct Holder<T, true> {
  using Type = float;
};
// The type in which a value of type T is computed.
template <class T>
using Held = typename Holder<T>::Type;

template <class T, class From>
__device__ Held<T> cast(From value) {
  if constexpr (same_type<T, bfloat16>) {
    return __uint_as_float(narrow_pair<T>(0.f, value));
  } else if constexpr (same_type<T, float16>) {
    return widen(narrow<T>(value));
  } else if constexpr (same_type<T, unsigned char>) {
    return static_cast<long long>(value);  // so that a negative float wraps round
  } else {
    return static_cast<T>(value);
  }
}

// The compiler would otherwise join a product with the next sum, and skip its rounding.
template <class T>
__device__ T product(T a, T b) {
  if constexpr (same_type<T, float>) return __fmul_rn(a, b);
  return a * b;
}

__device__ inline float rough_quotient(float a, float b) {
  asm("rcp.approx.f32 %0, %0;" : "+f"(b));
  return a * b;
}

template <class T>
__device__ T leftover(T a, T b) {
  if constexpr (same_type<T, float>) {
    return fmodf(a, b);
  } else {
    return a % b;
  }
}

template <class T>
__device__ T magnitude(T x) {
  if constexpr (same_type<T, float>) return fabsf(x);
  return x > 0 ? x : -x;
}

template <class T>
__device__ bool differs(T a, T b) {
  return a != b;
}

template <class T>
__device__ T larger(T a, T b) {
  if constexpr (same_type<T, float>) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
  return a > b ? a : b;
}

template <class T>
__device__ T smaller(T a, T b) {
  if constexpr (same_type<T, float>) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
  }
  return a < b ? a : b;
}

// Both need sm_89. As templates, they are compiled only where they are used.
template <class T>
__device__ unsigned char e4m3_bits(T x) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
  return pair;
}

template <class T>
__device__ unsigned char e5m2_bits(T x) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(x));
  return pair;
}

__device__ inline float logistic(float x) { return 1.f / (1.f + expf(-x)); }

__device__ inline float normal_share(float x) { return 0.5f * (1.f + erff(x * 0.707106781f)); }

__noinline__ __device__ inline float far_angle(float x) { return atan2f(sinf(x), cosf(x)); }

constexpr float largest_near_angle = 1e6f;

// The hardware's sine is good only within a turn. Adding 1.5 * 2^23 rounds the number of turns, and
// 2 pi in two parts takes them off, to within 1e-7.
template <bool may_be_far>
__device__ float within_a_turn(float x) {
  if (may_be_far && fabsf(x) > largest_near_angle) return far_angle(x);
  const float turns = __fadd_rn(fmaf(x, 0.159154943f, 12582912.f), -12582912.f);
  return fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, x));
}

// Both take an angle within a turn.
__device__ inline float rough_sine(float angle) {
  return fabsf(angle) < 0.01f ? angle : __sinf(angle);
}

__device__ inline float rough_cosine(float angle) { return __cosf(angle); }
