// Along one axis of a pool, a resize or a pad: which positions of the source a position of the
// result takes, and with what weights. The arithmetic of places is torch's.
#pragma once

#include "common/vector.cuh"

// In the order of schedule.py.
enum Kind { window, adaptive, nearest, linear, pad };

template <class Config, int axis>
struct Axis {
  using Place = decltype(as_signed(typename Config::Index{}));
  static constexpr bool is_unused = axis < 3 - Config::rank, is_forward = Config::is_forward;
  static constexpr int kind = is_unused ? -1 : Config::kind, taps = Config::taps[axis];
  static constexpr int size = Config::window[4 * axis], stride = Config::window[4 * axis + 1];
  static constexpr int padding = Config::window[4 * axis + 2], gap = Config::window[4 * axis + 3];
  static constexpr float half = Config::variant == (kind == nearest) ? 0.5f : 0.f;

  const Place inputs, outputs, own;
  const float scale;

  struct Tap {
    Place at;
    float weight;
    bool counts;
  };

  // Of an adaptive window, on an axis of `from` positions that become `to`.
  __device__ static Place start(Place at, Place from, Place to) { return at * to / from; }
  __device__ static Place end(Place at, Place from, Place to) {
    return ((at + 1) * to + from - 1) / from;
  }

  // Where an output lies among the inputs.
  __device__ float among_inputs(Place output) const {
    return fmaxf(scale * (output + half) - half, 0.f);
  }

  // The reverse, moved a little to this `side` so that no rounding can lose an output.
  __device__ Place among_outputs(Place input, float side) const {
    const float found = (input + half) / scale - half;
    return fminf(ceilf(found + side * (0.01f + 1e-6f * fminf(found, outputs))), outputs);
  }

  __device__ Place nearest_output(Place input) const {
    return min(Place(ceilf(input * scale - half)), outputs);
  }

  // The inputs that an output's average divides by.
  __device__ float share(Place output) const {
    if constexpr (Config::is_max || Config::divisor != 0) {
      return 1.f;
    } else if constexpr (kind == adaptive) {
      return reciprocal(end(output, outputs, inputs) - start(output, outputs, inputs));
    } else {
      const Place first = output * stride - padding, margin = Config::variant ? padding : 0;
      return reciprocal(min(first + size, inputs + margin) - max(first, -margin));
    }
  }

  // Whether a reflecting pad shows this input before the plane, and the place where it does after.
  __device__ bool is_mirrored_before() const { return own > 0 && own <= padding; }
  __device__ Place mirrored_after() const { return padding + 2 * (inputs - 1) - own; }

  __device__ Place first() const {
    if constexpr (kind == window) {
      const Place beyond = own + padding - (size - 1) * gap;
      return is_forward ? own * stride - padding : (max(beyond, Place(0)) + stride - 1) / stride;
    } else if constexpr (kind == adaptive) {
      return is_forward ? start(own, outputs, inputs) : start(own, inputs, outputs);
    } else if constexpr (kind == nearest) {
      return is_forward ? min(Place((own + half) * scale), inputs - 1) : nearest_output(own);
    } else if constexpr (kind == linear) {
      if constexpr (is_forward) return min(Place(among_inputs(own)), inputs - 1);
      return own > 1 ? among_outputs(own - 1, -1) : 0;
    } else if constexpr (kind == pad && is_forward) {
      const Place at = Config::variant ? abs(own - padding) : max(own - padding, Place(0));
      return min(at, Config::variant ? 2 * (inputs - 1) - at : inputs - 1);
    } else if constexpr (kind == pad) {
      return own || Config::variant ? own + padding : 0;
    }
    return 0;
  }

  // One past the last, where the number of taps is not compiled in.
  __device__ Place limit() const {
    if constexpr (kind == adaptive)
      return is_forward ? end(own, outputs, inputs) : end(own, inputs, outputs);
    if constexpr (kind == nearest) return nearest_output(own + 1);
    if constexpr (kind == pad && Config::variant)
      return first() + 1 + is_mirrored_before() + (own < inputs - 1 && mirrored_after() < outputs);
    if constexpr (kind == pad) return own < inputs - 1 ? own + padding + 1 : outputs;
    return own < inputs - 1 ? among_outputs(own + 1, 1) : outputs;
  }

  // A tap that does not count still has a place that may be read.
  __device__ Tap tap(Place first, Place number) const {
    const Place at = first + number * (is_forward ? gap : 1);
    if constexpr (kind == window && is_forward) {
      const Place inside = min(max(at, Place(0)), inputs - 1);
      return {inside, share(own), inside == at};
    } else if constexpr (kind == window) {
      const Place inside = min(at, outputs - 1), past = own + padding - at * stride;
      return {inside, share(inside), inside == at && past >= 0 && past % gap == 0};
    } else if constexpr (kind == adaptive) {
      return {at, share(is_forward ? own : at), true};
    } else if constexpr (kind == linear && is_forward) {
      const float part = among_inputs(own) - first;
      return {min(at, inputs - 1), number ? part : 1 - part, true};
    } else if constexpr (kind == linear) {
      const float place = among_inputs(at);
      const Place low = min(Place(place), inputs - 1), high = min(low + 1, inputs - 1);
      const float weight = (low == own ? 1 - (place - low) : 0) + (high == own ? place - low : 0);
      return {at, weight, low == own || high == own};
    } else if constexpr (kind == pad && Config::variant && !is_forward) {
      const Place mirrored = number == 1 && is_mirrored_before() ? padding - own : mirrored_after();
      return {number ? mirrored : at, 1.f, true};
    }
    return {at, 1.f, true};
  }

  template <class Visit>
  __forceinline__ __device__ void each(Visit visit) const {
    const Place from = first();
    if constexpr (taps > 0 && taps <= 4) {
      unrolled<taps>([&](int number) { visit(tap(from, number)); });
    } else {
      const Place count = taps ? taps : limit() - from;
#pragma unroll(axis == 2 ? 4 : 1)
      for (Place number = 0; number < count; ++number) visit(tap(from, number));
    }
  }
};
