// A bias before a norm, and a scale and a shift after it. Each has a value for each channel, or for
// each sample and channel. An absent one is a null pointer, and costs nothing.
#pragma once

#include "common/reduce.cuh"

template <class Config>
struct Factors {
  using InputBias = typename Config::InputBias;
  using Scale = typename Config::Scale;
  using Shift = typename Config::Shift;

  const InputBias* input_bias;
  const Scale* scale;
  const Shift* shift;
  InputBias* grad_input_bias;
  Scale* grad_scale;
  Shift* grad_shift;
  float2* bias_partials;  // [channel][member]: the sum of the input's gradient, and a zero

  struct Values {
    InputBias input_bias;
    Scale scale;
    Shift shift;
  };

  // `channel` is counted through all samples.
  template <class Index>
  __device__ Values factors_of(Index channel, Index parameter) const {
    Values values{};
    if (input_bias)
      values.input_bias = input_bias[Config::input_bias_per_sample ? channel : parameter];
    if (scale) values.scale = scale[Config::scale_per_sample ? channel : parameter];
    if (shift) values.shift = shift[Config::shift_per_sample ? channel : parameter];
    return values;
  }
};

namespace kernels {

// The gradients of the factors, the weight and the bias, from the partials that backward left. A
// block takes one channel, and `helpers` of its threads take one sample.
template <class Config>
struct norm_factor_gradients {
  using Index = typename Config::Index;
  struct Arguments : Factors<Config> {
    const typename Config::Weight* weight;
    const typename Config::Bias* bias;
    typename Config::Weight* grad_weight;
    typename Config::Bias* grad_bias;
    float2* partials;
    Index samples, parameters, team, applying_team;
  };

  // Calls visit(channel, total) in one thread for each sample.
  template <class Visit>
  __device__ static void each_sample(const Arguments& arguments, const float2* partials, Index team,
                                     Visit visit) {
    const auto channel = [&](int sample) { return sample * arguments.parameters + blockIdx.x; };
    merge_items<Config::threads, Config::helpers, 4>(
        arguments.samples, team,
        [&](int sample, Index i) { return Sums::from(0, partials[channel(sample) * team + i]); },
        [&](int sample, Sums total, int helper) {
          if (helper == 0) visit(channel(sample), total);
        });
  }

  template <class T>
  __device__ static void put(bool wanted, T* gradient, Index place, float value) {
    if (wanted && gradient) gradient[place] = narrow<T>(value);
  }

  __device__ static void run(const Arguments& arguments) {
    const Index parameter = blockIdx.x;
    const float weight = arguments.weight ? widen(arguments.weight[parameter]) : 1.f;
    const float bias = arguments.bias ? widen(arguments.bias[parameter]) : 0.f;
    const auto put_outer = [&](bool per_sample, Index place, Sums sums) {
      const float of_scale = weight * sums.projected + bias * sums.plain;
      put(per_sample == Config::scale_per_sample, arguments.grad_scale, place, of_scale);
      put(per_sample == Config::shift_per_sample, arguments.grad_shift, place, sums.plain);
    };
    // After the scale, before it, and of the input.
    Several<Sums, 3> totals{};
    each_sample(arguments, arguments.partials, arguments.team, [&](Index channel, Sums sums) {
      const float scale =
          arguments.scale ? widen(arguments.factors_of(channel, parameter).scale) : 1.f;
      put_outer(true, channel, sums);
      totals.each[0] = totals.each[0].merge(sums);
      totals.each[1] = totals.each[1].merge({sums.plain * scale, sums.projected * scale});
    });
    if (arguments.bias_partials) {
      each_sample(arguments, arguments.bias_partials, arguments.applying_team,
                  [&](Index channel, Sums sums) {
                    put(Config::input_bias_per_sample, arguments.grad_input_bias, channel,
                        sums.plain);
                    totals.each[2] = totals.each[2].merge(sums);
                  });
    }
    totals = merge_neighbours<Config::threads>(totals);
    if (threadIdx.x) return;
    put_outer(false, parameter, totals.each[0]);
    put(true, arguments.grad_weight, parameter, totals.each[1].projected);
    put(true, arguments.grad_bias, parameter, totals.each[1].plain);
    put(!Config::input_bias_per_sample, arguments.grad_input_bias, parameter, totals.each[2].plain);
  }
};

}  // namespace kernels
