// Who owns what in a depthwise convolution over images.
//
// A thread has `vector` channels, whose weights stay in registers. In each turn it walks down a
// band of rows, over a `strip` of columns. For that it reads `span` columns of each row, once, from
// the `first` on. A block has `lanes` threads side by side along the channels, for each of its
// `seats`. The turns of a set of channels go round its blocks, which are a `team`. A band may go on
// from one sample into the next, so that all seats can have equally many steps.
#pragma once

#include "depthwise2d/plane.cuh"

template <class Config>
struct Walk {
  using Index = typename Config::Index;
  static constexpr int vector = Config::vector, strip = Config::strip, span = Config::span;
  static constexpr int lanes = Config::lanes, seats = Config::seats;
  static constexpr int taps = Config::taps_down * Config::taps_across, stride = Config::stride_down;
  static constexpr int reach = (Config::taps_down - 1) * Config::dilation_down;

  static constexpr Index vectors = Config::channels / vector;

  // The part of a turn that lies in one sample, from its `first` step to before its `last`.
  struct Leg {
    Index sample;
    int first, last, strip;
  };

  const Depthwise2dArguments<Config>& arguments;
  Index channel, member;
  bool is_active;
  float weight[taps][vector], input_bias[vector];

  __device__ Walk(const Depthwise2dArguments<Config>& arguments) : arguments(arguments) {
    constexpr Index sets = (vectors + lanes - 1) / lanes;
    channel = blockIdx.x % sets * lanes + threadIdx.x % lanes;
    member = blockIdx.x / sets;
    is_active = channel < vectors && threadIdx.x < lanes * seats;
    unrolled<vector>([&](int e) {
      const bool is_given = arguments.input_bias && is_active;
      input_bias[e] = is_given ? widen(arguments.input_bias[channel * vector + e]) : 0.f;
    });
    read_weights();
  }

  // Neighbouring lanes' weights lie far apart, so the block reads them together.
  __device__ void read_weights() {
    constexpr int own = vector * taps, count = lanes * own;
    __shared__ typename Config::Weight shared[count];
    const Index start = (channel - threadIdx.x % lanes) * own;
    unrolled<(count + Config::threads - 1) / Config::threads>([&](int round) {
      const int i = round * Config::threads + threadIdx.x;
      if (i < count) shared[i] = arguments.weight[min(start + i, vectors * own - 1)];
    });
    __syncthreads();
    unrolled<own>(
        [&](int i) { weight[i % taps][i / taps] = widen(shared[threadIdx.x % lanes * own + i]); });
  }

  // The input bias goes only where x is.
  __device__ float biased(float value, int e, bool is_inside) const {
    return arguments.input_bias && is_inside ? value + input_bias[e] : value;
  }

  __device__ Plane<Config> input(Leg leg) const {
    return {leg.sample, channel * vector, int(arguments.height), int(arguments.width)};
  }
  __device__ Plane<Config> output(Leg leg) const {
    const int height = arguments.output_height, width = arguments.output_width;
    return {leg.sample, channel * vector, height, width};
  }

  template <class Visit>
  __device__ void each_leg(Visit visit) const {
    const Index count = is_active ? arguments.bands * arguments.strips : 0;
    const Index length = arguments.steps_of_sample;
#pragma unroll 1
    for (Index i = member * seats + threadIdx.x / lanes; i < count; i += arguments.team * seats) {
      const Index start = i / arguments.strips * arguments.steps;
      Index sample = start / length;
      int first = start % length, left = arguments.steps;
#pragma unroll 1
      for (; left > 0 && sample < arguments.batch; left -= length - first, first = 0, ++sample)
        visit(Leg{sample, first, min(first + left, int(length)), int(i % arguments.strips)});
    }
  }

  // Calls visit(tap, rows, columns), with the distances of each tap from the first.
  template <class Visit>
  __device__ static void each_tap(Visit visit) {
    unrolled<taps>([&](int tap) {
      visit(tap, tap / Config::taps_across * Config::dilation_down,
            tap % Config::taps_across * Config::dilation_across);
    });
  }

  // Calls work(step) for each step, once load(step) has run. The loads of one step are on their way
  // during the work of the one before, whose `take` has freed their registers.
  template <class Prefetch, class Load, class Take, class Work>
  __device__ static void pipeline(int begin, int end, Prefetch prefetch, Load load, Take take,
                                  Work work) {
    load(begin);
    unrolled<Config::ahead - 1>([&](int i) { prefetch(begin + 1 + i); });
#pragma unroll 1
    for (int step = begin; step < end; ++step) {
      take(step);
      load(step + 1);
      if (Config::ahead) prefetch(step + Config::ahead);
      work(step);
    }
  }
};
