// Scales each channel's weights as a BatchNorm with known statistics would scale their result.
#include "common/vector.cuh"

namespace kernels {

template <class Config>
struct fold_norm {
  using Element = typename Config::Element;
  using Index = typename Config::Index;

  struct Arguments {
    const typename Config::Weight* weight;
    const typename Config::Norm *mean, *variance, *gain, *offset;
    const Element* term;
    Element *folded, *bias;
    float eps;
    Index elements, length;
  };

  __device__ static void run(const Arguments& a) {
    unrolled<Config::tile / Config::threads>([&](int i) {
      const Index own = Index(blockIdx.x) * Config::tile + i * Config::threads + threadIdx.x;
      if (own >= a.elements) return;
      const Index channel = own / a.length;
      const float factor = widen(a.gain[channel]) * rsqrtf(widen(a.variance[channel]) + a.eps);
      a.folded[own] = narrow<Element>(widen(a.weight[own]) * factor);
      if (own != channel * a.length) return;
      const float bias = widen(a.offset[channel]) - widen(a.mean[channel]) * factor;
      a.bias[channel] = narrow<Element>(a.term ? bias + widen(a.term[channel]) : bias);
    });
  }
};

}  // namespace kernels
