// Merges the moments that the ranks of a SyncBatchNorm have sent each other.
//
// A thread owns one channel, and takes the ranks in order, so that every rank gets the same bits.
#include "common/reduce.cuh"

namespace kernels {

template <class Config>
struct merge_ranks {
  using Index = typename Config::Index;
  using Running = typename Config::Running;
  struct Arguments {
    const float2* messages;
    const Running *running_mean, *running_var;
    Running *next_mean, *next_var;
    float2* statistics;
    float* count;
    float eps, momentum;
    Index ranks, channels;
  };

  __device__ static void run(const Arguments& arguments) {
    const Index channel = Index(blockIdx.x) * Config::threads + threadIdx.x;
    if (channel >= arguments.channels) return;
    Moments total{};
#pragma unroll 8
    for (Index rank = 0; rank < arguments.ranks; ++rank) {
      const float2* message = arguments.messages + rank * (arguments.channels + 1);
      total = total.merge(Moments::from(message[arguments.channels].x, message[channel]));
    }
    const float variance = total.count ? total.squares / total.count : 0.f;
    arguments.statistics[channel] = {total.mean, rsqrtf(variance + arguments.eps)};
    if (channel == 0) *arguments.count = total.count;
    if (!arguments.running_mean) return;
    // Fewer than two values have no variance.
    const auto blend = [&](Running old, float fresh) {
      const float next = (1.f - arguments.momentum) * widen(old) + arguments.momentum * fresh;
      return total.count >= 2.f ? narrow<Running>(next) : old;
    };
    arguments.next_mean[channel] = blend(arguments.running_mean[channel], total.mean);
    arguments.next_var[channel] =
        blend(arguments.running_var[channel], total.squares / (total.count - 1.f));
  }
};

}  // namespace kernels
