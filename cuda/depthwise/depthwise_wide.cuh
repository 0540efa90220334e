// Depthwise kernels whose windows do not fit in registers. A thread makes one value, tap by tap.
// Backward first leaves the gradient before the activation in memory, as `gated`.
#pragma once

enum class Job { output, gated, input_gradient, sums };

namespace kernels {

template <class Config>
struct depthwise_wide {
  using Arguments = DepthwiseArguments<Config>;
  using Index = typename Config::Index;
  using Element = typename Config::Element;
  const Arguments& arguments;

  __device__ Index offset(Index sample, Index channel, Index position, Index length) const {
    return Config::planar ? (sample * arguments.channels + channel) * length + position
                          : (sample * length + position) * arguments.channels + channel;
  }

  // A position in the padding wraps round to one past the end.
  __device__ float input(Index sample, Index channel, Index output, Index tap) const {
    const Index position = output + tap * arguments.dilation - arguments.left;
    if (position >= arguments.length) return 0.f;
    return widen(arguments.x[offset(sample, channel, position, arguments.length)]) +
           arguments.input_bias_of(channel);
  }

  __device__ float gated(Index sample, Index channel, Index position) const {
    if (position >= arguments.output_length) return 0.f;
    return arguments.gated[offset(sample, channel, position, arguments.output_length)];
  }

  __device__ void make_value() const {
    constexpr bool back = Config::job == Job::input_gradient;
    const Index length = back ? arguments.length : arguments.output_length;
    const Index thread = Index(blockIdx.x) * Config::threads + threadIdx.x;
    const Index sample = thread / length / arguments.channels;
    const Index channel = (Config::planar ? thread / length : thread) % arguments.channels;
    const Index position = (Config::planar ? thread : thread / arguments.channels) % length;
    if (sample >= arguments.batch) return;
    float sum = back ? 0.f : arguments.bias_of(channel);
    for (Index tap = 0; tap < arguments.width; ++tap) {
      sum += widen(arguments.weight[channel * arguments.width + tap]) *
             (back ? gated(sample, channel, position + arguments.left - tap * arguments.dilation)
                   : input(sample, channel, position, tap));
    }
    if constexpr (back) {
      arguments.grad_x[thread] = narrow<Element>(sum);
      if (arguments.input_bias) arguments.gated[arguments.part + thread] = sum;
    } else if constexpr (Config::job == Job::gated) {
      arguments.gated[thread] =
          backpropagate<Config::activation>(sum, widen(arguments.grad_y[thread]));
    } else {
      arguments.y[thread] = narrow<Element>(activate<Config::activation>(sum));
    }
  }

  // A block makes one sum of one channel. The input's gradient lies unrounded after `gated`.
  __device__ void make_sum() const {
    const Index tap = blockIdx.x % (arguments.width + 2),
                channel = blockIdx.x / (arguments.width + 2);
    const bool of_input = tap > arguments.width;
    const Index length = !of_input              ? arguments.output_length
                         : arguments.input_bias ? arguments.length
                                                : 0;
    float sum = 0.f;
    for (Index i = threadIdx.x; i < arguments.batch * length; i += Config::threads) {
      const Index sample = i / length, position = i % length;
      const float gradient =
          arguments
              .gated[(of_input ? arguments.part : 0) + offset(sample, channel, position, length)];
      sum += tap < arguments.width ? gradient * input(sample, channel, position, tap) : gradient;
    }
    sum = merge_neighbours<Config::threads>(Sums{sum, 0.f}).plain;
    if (threadIdx.x == 0) arguments.partials[tap * arguments.channels + channel] = sum;
  }

  __device__ static void run(const Arguments& arguments) {
    if constexpr (Config::job == Job::sums) {
      depthwise_wide{arguments}.make_sum();
    } else {
      depthwise_wide{arguments}.make_value();
    }
  }
};

}  // namespace kernels
