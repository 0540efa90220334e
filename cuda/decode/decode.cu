// A step of decoding. A thread owns one channel of one sample, and so its part of the state.
#include "common/activation.cuh"
#include "common/vector.cuh"

namespace kernels {

template <class Config>
struct decode_step {
  using Element = typename Config::Element;
  using State = typename Config::State;
  using Index = typename Config::Index;
  static constexpr int width = Config::width;

  struct Arguments {
    const Element* x;
    State* state;
    const typename Config::Weight* weight;
    const typename Config::Bias* bias;
    const unsigned *counts, *indices;
    Element* y;
    Index batch, channels, tokens, rows, kept;
    Index x_sample, x_channel, x_position, state_sample, state_channel, state_position;
  };

  // Where the next token goes in a ring. Without a ring, the oldest position is the first.
  __device__ static Index head_of(const Arguments& a, Index sample) {
    if (!a.counts || !a.state) return 0;
    const int remainder = int(a.counts[sample]) % int(a.kept);
    return remainder < 0 ? remainder + a.kept : remainder;
  }

  __device__ static void run(const Arguments& a) {
    const Index own = Index(blockIdx.x) * Config::threads + threadIdx.x;
    const Index sample = own / a.channels, channel = own % a.channels;
    if (sample >= a.batch) return;
    const Index y_position = Config::channels_last ? a.channels : 1;
    Element* y =
        a.y + sample * a.channels * a.tokens + channel * (Config::channels_last ? 1 : a.tokens);
    // A negative index is a very large row.
    const Index row = a.indices ? Index(int(a.indices[sample])) : sample;
    if (row >= a.rows) {
      for (Index t = 0; t < a.tokens; ++t) y[t * y_position] = narrow<Element>(0.f);
      return;
    }
    const Element* x = a.x + sample * a.x_sample + channel * a.x_channel;
    const Index start = row * a.state_sample + channel * a.state_channel, head = head_of(a, sample);
    const auto slot = [&](Index i) { return start + (head + i) % a.kept * a.state_position; };
    // The state's positions from the oldest on, and then x's. A width of 1 needs no state.
    const auto joined = [&](Index i) {
      return a.state && i < a.kept ? widen(a.state[slot(i)])
                                   : widen(x[(i - a.kept) * a.x_position]);
    };

    for (Index t = 0; t < a.tokens; ++t) {
      float sum = a.bias ? widen(a.bias[channel]) : 0.f;
#pragma unroll 4
      for (int tap = 0; tap < width; ++tap)
        sum += widen(a.weight[channel * width + tap]) * joined(a.kept - (width - 1) + t + tap);
      y[t * y_position] = narrow<Element>(activate<Config::activation>(sum));
    }

    if (!a.state) return;
    // A ring overwrites its oldest positions, and leaves the others where they are.
    const Index turned = a.counts ? a.tokens : 0;
    for (Index i = a.counts && a.tokens < a.kept ? a.kept - a.tokens : 0; i < a.kept; ++i)
      a.state[slot(turned + i)] = narrow<State>(joined(a.tokens + i));
  }
};

}  // namespace kernels
