// Gathers the last tokens of each sequence. A short sequence is preceded by zeros.
#include "common/vector.cuh"

namespace kernels {

template <class Config>
struct last_tokens_gather {
  using Element = typename Config::Element;
  using Index = typename Config::Index;

  struct Arguments {
    const Element* x;
    const unsigned* bounds;
    Element* y;
    Index results, kept, tokens, channels, token_stride, channel_stride;
  };

  __device__ static void run(const Arguments& a) {
    unrolled<Config::tile / Config::threads>([&](int i) {
      const Index own = Index(blockIdx.x) * Config::tile + i * Config::threads + threadIdx.x;
      if (own >= a.results) return;
      const Index row = own / a.channels, sequence = row / a.kept;
      const int start = a.bounds[sequence], end = a.bounds[sequence + 1];
      const long long token = end - static_cast<long long>(a.kept - row % a.kept);
      const bool inside = token >= max(start, 0) && token < static_cast<long long>(a.tokens);
      const Index place = Index(token) * a.token_stride + own % a.channels * a.channel_stride;
      a.y[own] = inside ? a.x[place] : Element{};
    });
  }
};

}  // namespace kernels
