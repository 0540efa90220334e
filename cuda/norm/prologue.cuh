// A BatchNorm with known statistics, and an activation, that a GroupNorm applies to what it reads.
#pragma once

#include "common/activation.cuh"
#include "common/sweep.cuh"

// One thread's share. Without `Config::has_prologue` it passes values through, and costs nothing.
template <class Config>
struct Prologue {
  using Shape = Tile<Config>;
  static constexpr int channels = Shape::channels_per_thread;
  static constexpr int width = Config::has_prologue ? Shape::width : 1;

  struct Table {
    float mean[width], rstd[width], weight[width], bias[width];
  };

  float mean[channels], scale[channels], bias[channels];
  Sums sums[channels];

  template <class Arguments, class Index>
  __device__ static void describe(Table& table, int slot, const Arguments& arguments,
                                  Index channel) {
    if constexpr (Config::has_prologue) {
      const Index parameter = arguments.parameter_of(channel);
      const float2 known = arguments.prologue_statistics[parameter];
      const float weight = arguments.prologue_weight[parameter];
      const float bias = arguments.prologue_bias[parameter];
      table.mean[slot] = known.x;
      table.rstd[slot] = known.y;
      table.weight[slot] = weight;
      table.bias[slot] = bias;
    }
  }

  __device__ void read(const Table& table) {
    if constexpr (Config::has_prologue) {
#pragma unroll
      for (int own = 0; own < channels; ++own) {
        const int slot = Shape::slot(own);
        mean[own] = table.mean[slot];
        scale[own] = table.weight[slot] * table.rstd[slot];
        bias[own] = table.bias[slot];
        sums[own] = {};
      }
    }
  }

  __device__ float forward(float x, int own) const {
    if constexpr (!Config::has_prologue) return x;
    const float value = (x - mean[own]) * scale[own] + bias[own];
    // PyTorch rounds the result to 16 bits, which loses no less.
    constexpr bool is_narrow = sizeof(typename Config::Element) == 2;
    if (is_narrow && Config::prologue_activation == Activation::tanh) return rough_tanh(value);
    return activate<Config::prologue_activation>(value);
  }

  // The gradient of x as if the statistics were fixed. What they add later follows from the sums.
  __device__ float backward(float x, float gradient, int own, bool counts) {
    if constexpr (!Config::has_prologue) return gradient;
    const float centred = x - mean[own];
    gradient =
        backpropagate<Config::prologue_activation>(centred * scale[own] + bias[own], gradient);
    if (counts) sums[own] = sums[own].merge({gradient, gradient * centred});
    return gradient * scale[own];
  }
};
