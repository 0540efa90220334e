// The kernels for a window that does not fit in registers. They are built to be right, not fast.
//
// A block has one channel, and the `team` shares out its positions.
#pragma once

#include "common/activation.cuh"
#include "depthwise2d/plane.cuh"

template <class Config>
struct AnyWindow {
  using Index = typename Config::Index;
  using Element = typename Config::Element;
  static constexpr int taps = Config::taps_down * Config::taps_across;

  const Depthwise2dArguments<Config>& arguments;
  Index channel = blockIdx.x % Config::channels, member = blockIdx.x / Config::channels;
  int height = arguments.output_height, width = arguments.output_width;

  __device__ Plane<Config> input(Index sample) const {
    return {sample, channel, int(arguments.height), int(arguments.width)};
  }
  __device__ Plane<Config> output(Index sample) const { return {sample, channel, height, width}; }
  __device__ static float read(const Element* tensor, Plane<Config> plane, int row, int column) {
    return plane.has(row, column) ? widen(tensor[plane.place(row, column)]) : 0.f;
  }
  __device__ float weight(int tap) const { return widen(arguments.weight[channel * taps + tap]); }

  // Calls visit(sample, row, column) for this thread's positions in planes of such a size.
  template <class Visit>
  __device__ void each_position(Index rows, Index columns, Visit visit) const {
    const Index count = arguments.batch * rows * columns, round = arguments.team * Config::threads;
    for (Index i = member * Config::threads + threadIdx.x; i < count; i += round)
      visit(i / columns / rows, int(i / columns % rows), int(i % columns));
  }

  __device__ int down(int tap) const {
    return tap / Config::taps_across * Config::dilation_down - int(arguments.top);
  }
  __device__ int across(int tap) const {
    return tap % Config::taps_across * Config::dilation_across - Config::left;
  }

  // What a tap of this output's window lies on.
  __device__ float under(int tap, Index sample, int row, int column) const {
    row = row * Config::stride_down + down(tap);
    column = column * Config::stride_across + across(tap);
    const bool is_biased = arguments.input_bias && input(sample).has(row, column);
    const float value = read(arguments.x, input(sample), row, column);
    return is_biased ? value + widen(arguments.input_bias[channel]) : value;
  }

  __device__ void forward() const {
    const float2 affine = arguments.affine_of(channel);
    each_position(height, width, [&](Index sample, int row, int column) {
      float sum[1] = {};
      for (int tap = 0; tap < taps; ++tap) sum[0] += under(tap, sample, row, column) * weight(tap);
      sum[0] = sum[0] * affine.x + affine.y;
      activate_all<Config::activation, Element>(sum);
      arguments.y[output(sample).place(row, column)] = narrow<Element>(sum[0]);
    });
  }

  // The whole block calls.
  __device__ void write_total(int index, float value) const {
    value = merge_neighbours<Config::threads>(Sums{value, 0.f}).plain;
    if (threadIdx.x > 0) return;
    arguments.partials[(member * (taps + 2) + index) * Config::channels + channel] = value;
  }

  __device__ void backward() const {
    float drift = 0.f;
    each_position(arguments.height, arguments.width, [&](Index sample, int row, int column) {
      float sum = 0.f;
      for (int tap = 0; tap < taps; ++tap) {
        const int r = row - down(tap), c = column - across(tap);
        if (r % Config::stride_down || c % Config::stride_across) continue;
        const int y_row = r / Config::stride_down, y_column = c / Config::stride_across;
        sum += read(arguments.grad_y, output(sample), y_row, y_column) * weight(tap);
      }
      arguments.grad_x[input(sample).place(row, column)] = narrow<Element>(sum);
      drift += sum;
    });
    write_total(taps + 1, drift);
    // The bias is like one more tap, which lies on ones.
    for (int tap = 0; tap <= taps; ++tap) {
      float total = 0.f;
      each_position(height, width, [&](Index sample, int row, int column) {
        const float gradient = read(arguments.grad_y, output(sample), row, column);
        total += tap < taps ? gradient * under(tap, sample, row, column) : gradient;
      });
      write_total(tap, total);
    }
  }
};

namespace kernels {

template <class Config>
struct depthwise2d_any_forward {
  using Arguments = Depthwise2dArguments<Config>;
  __device__ static void run(const Arguments& arguments) { AnyWindow<Config>{arguments}.forward(); }
};

template <class Config>
struct depthwise2d_any_backward {
  using Arguments = Depthwise2dArguments<Config>;
  __device__ static void run(const Arguments& arguments) {
    AnyWindow<Config>{arguments}.backward();
  }
};

}  // namespace kernels
