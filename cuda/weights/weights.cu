// Casts several convolutions' weights, and turns them between contiguous and channels-last.
//
// A thread owns a group: all taps of `vector` neighbouring channels of one filter. In the
// contiguous layout that is one piece of memory, and channels-last it is a vector for each tap. The
// thread turns it in its registers, so each tensor crosses memory once.
#include "common/vector.cuh"

namespace kernels {

template <class Config>
struct weights_turn {
  using Index = typename Config::Index;
  using Source = typename Config::Source;
  using Result = typename Config::Result;
  static constexpr int count = Config::count, taps = Config::taps, vector = Config::vector;

  struct Arguments {
    const Source* sources[count];
    Result* results[count];
    // Each weight's first block, and its sizes.
    Index starts[count], groups[count], channels[count];
  };

  template <class T>
  using Piece = Vector<T, (sizeof(T) * vector > 16 ? 16 / sizeof(T) : vector)>;

  // Calls visit(offset, first, step) for each piece of a group. Its elements are those from `first`
  // on, so many steps apart, in the contiguous order.
  template <bool is_last, int length, class Visit>
  __forceinline__ __device__ static void each_piece(Index group, Index channels, Visit visit) {
    const Index before = group * vector, channel = before % channels;
    unrolled<taps * vector / length>([&](int piece) {
      const int tap = piece * length / vector, inner = piece * length % vector;
      if constexpr (is_last) {
        visit((before - channel) * taps + tap * channels + channel + inner, inner * taps + tap,
              taps);
      } else {
        visit(before * taps + piece * length, piece * length, 1);
      }
    });
  }

  __forceinline__ __device__ static void run(const Arguments& a) {
    const Source* source = a.sources[0];
    Result* result = a.results[0];
    Index start = 0, groups = a.groups[0], channels = a.channels[0];
    unrolled<count>([&](int i) {
      if (blockIdx.x < a.starts[i]) return;
      source = a.sources[i], result = a.results[i];
      start = a.starts[i], groups = a.groups[i], channels = a.channels[i];
    });
    const Index group = (blockIdx.x - start) * Config::threads + threadIdx.x;
    if (group >= groups) return;

    using In = Piece<Source>;
    using Out = Piece<Result>;
    float values[taps * vector];
    each_piece<!Config::to_last, In::length>(group, channels, [&](Index at, int first, int step) {
      const In piece = In::template load<false>(source + at, 0);
      unrolled<In::length>([&](int e) { values[first + e * step] = piece[e]; });
    });
    each_piece<Config::to_last, Out::length>(group, channels, [&](Index at, int first, int step) {
      float piece[Out::length];
      unrolled<Out::length>([&](int e) { piece[e] = values[first + e * step]; });
      Out::pack(piece).template store<false>(result + at, 0);
    });
  }
};

}  // namespace kernels
