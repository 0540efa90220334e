// Writes each window of a convolution as the channels of one position.
//
// A thread owns a piece: eight neighbouring values of one window. It reads them one by one, mostly
// from L1, and writes them together. Each tensor crosses memory once.
#include "common/vector.cuh"

namespace kernels {

template <class Config>
struct unfold_windows {
  using Index = typename Config::Index;
  using Element = typename Config::Element;
  using Data = Vector<Element, 16 / sizeof(Element)>;
  static constexpr unsigned taps = Config::taps, channels = Config::channels;

  struct Arguments {
    const Element* x;
    Element* result;
    Index pieces, inputs[3], outputs[3], steps[5];
  };

  // Moves a place along one axis to the next digit of its `tap`, and tells whether that is in x.
  template <int axis>
  __device__ static bool reach(const Arguments& a, Index own, unsigned& tap, Index& place) {
    constexpr unsigned size = Config::window[4 * axis], stride = Config::window[4 * axis + 1];
    constexpr unsigned padding = Config::window[4 * axis + 2], gap = Config::window[4 * axis + 3];
    const Index at = own * stride + tap % size * gap - padding;  // a negative one wraps round
    tap /= size, place += at * a.steps[2 + axis];
    return padding == 0 || at < a.inputs[axis];
  }

  __forceinline__ __device__ static void run(const Arguments& a) {
    const Index piece = Index(blockIdx.x) * Config::threads + threadIdx.x;
    if (piece >= a.pieces) return;
    const unsigned first = piece % (Config::width / 8) * 8;
    Index sample = piece / (Config::width / 8), own[3] = {};
    unrolled<Config::rank>([&](int i) {
      own[2 - i] = sample % a.outputs[2 - i];
      sample /= a.outputs[2 - i];
    });

    alignas(16) Element values[8];
    unrolled<8>([&](int e) {
      const unsigned column = first + e;
      unsigned tap = Config::channels_last ? column / channels : column % taps;
      const unsigned channel = Config::channels_last ? column % channels : column / taps;
      Index place = sample * a.steps[0] + channel * a.steps[1];
      bool is_there = column < taps * channels;
      is_there &= reach<2>(a, own[2], tap, place);
      is_there &= reach<1>(a, own[1], tap, place);
      is_there &= reach<0>(a, own[0], tap, place);
      values[e] = is_there ? a.x[place] : Element{};
    });
    unrolled<8 / Data::length>([&](int i) {
      reinterpret_cast<const Data*>(values)[i].template store<false>(a.result + piece * 8, i);
    });
  }
};

}  // namespace kernels
