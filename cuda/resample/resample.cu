// Pools, resizes and pads in one to three dimensions, in both directions.
//
// A thread owns one position of the result, in `vector` neighbouring channels, and gathers what
// that takes of the source. Backward gathers too, so it needs no atomics. Each tensor crosses
// memory once, because neighbouring threads find a position that they share in L1 or L2.
#include "resample/axis.cuh"

// A thread's channels in one tensor, which travel in runs. Its steps count those, but for channels.
template <class Config, class T, int run>
struct Channels {
  using Index = typename Config::Index;
  using Raw = typename Words<sizeof(T) * run>::Type;
  static constexpr int vector = Config::vector;

  T* const tensor;
  const Index (&steps)[5];
  const Index sample, first, channels;

  __device__ Raw* address(const Index (&at)[3], int inner) const {
    const Index channel = Config::is_ragged ? min(first + inner, channels - 1) : first + inner;
    const Index runs = sample * steps[0] + at[0] * steps[2] + at[1] * steps[3] + at[2] * steps[4];
    return reinterpret_cast<Raw*>(tensor + (runs * run + (run > 1 ? channel : channel * steps[1])));
  }

  template <class Held>
  __device__ void load(const Index (&at)[3], Held (&values)[vector]) const {
    unrolled<vector / run>([&](int piece) {
      const Raw raw = *address(at, piece * run);
      unrolled<run>([&](int e) {
        if constexpr (same_type<Held, float>) {
          values[piece * run + e] = Vector<T, run>{raw}[e];
        } else {
          values[piece * run + e] = reinterpret_cast<const Held*>(&raw)[e];
        }
      });
    });
  }

  // A channel past the end has been computed as the last one, and so may be stored there too.
  template <class Held>
  __device__ void store(const Index (&at)[3], const Held (&values)[vector]) const {
    unrolled<vector / run>([&](int piece) {
      alignas(16) Held part[run];
      unrolled<run>([&](int e) { part[e] = values[piece * run + e]; });
      if constexpr (same_type<Held, float>) {
        *address(at, piece * run) = Vector<T, run>::pack(part).raw;
      } else {
        *address(at, piece * run) = *reinterpret_cast<const Raw*>(part);
      }
    });
  }
};

namespace kernels {

template <class Config>
struct resample_gather {
  using Index = typename Config::Index;
  using Source = typename Config::Source;
  using Result = typename Config::Result;
  static constexpr int vector = Config::vector;
  static constexpr bool selects = Config::is_max && Config::is_forward;

  struct Arguments {
    Source* source;
    Result* result;
    unsigned* winners;
    // The threads that have work, the channels, and the vectors that those make.
    Index count, channels, groups;
    Index inputs[3], outputs[3], scales[3];
    Index source_steps[5], result_steps[5], winners_steps[5];
  };

  template <int axis>
  __device__ static Axis<Config, axis> along(const Arguments& a, const Index (&own)[3]) {
    using Place = typename Axis<Config, axis>::Place;
    return {Place(a.inputs[axis]), Place(a.outputs[axis]), Place(own[axis]),
            __uint_as_float(a.scales[axis])};
  }

  __device__ static unsigned in_plane(const Arguments& a, const Index (&at)[3]) {
    return (at[0] * a.inputs[1] + at[1]) * a.inputs[2] + at[2];
  }

  __forceinline__ __device__ static void run(const Arguments& a) {
    Index rest = Index(blockIdx.x) * Config::threads + threadIdx.x, own[3] = {}, group;
    if (rest >= a.count) return;
    const auto take = [&](Index size) {
      const Index before = rest;
      rest /= size;
      return before - rest * size;
    };
    if constexpr (Config::leads_last) group = take(a.groups);
    unrolled<Config::rank>(
        [&](int i) { own[2 - i] = take((Config::is_forward ? a.outputs : a.inputs)[2 - i]); });
    if constexpr (!Config::leads_last) group = take(a.groups);

    const Index first = group * vector;
    const Channels<Config, Source, Config::source_run> source{a.source, a.source_steps, rest, first,
                                                              a.channels};
    const Channels<Config, Result, Config::result_run> result{a.result, a.result_steps, rest, first,
                                                              a.channels};
    const Channels<Config, unsigned, Config::winners_run> winners{a.winners, a.winners_steps, rest,
                                                                  first, a.channels};

    constexpr unsigned nobody = ~0u;
    float totals[vector];
    unsigned best[vector];
    unrolled<vector>(
        [&](int e) { totals[e] = selects ? __uint_as_float(0xff800000u) : 0.f, best[e] = nobody; });
    along<0>(a, own).each([&](auto z) {
      along<1>(a, own).each([&](auto y) {
        along<2>(a, own).each([&](auto x) {
          const Index at[3] = {Index(z.at), Index(y.at), Index(x.at)};
          const bool counts = z.counts && y.counts && x.counts;
          float values[vector];
          source.load(at, values);
          if constexpr (Config::is_max && !selects) winners.load(at, best);
          unrolled<vector>([&](int e) {
            if constexpr (selects) {
              // As in torch, the first of equals wins, but the last NaN.
              if (counts && (values[e] > totals[e] || values[e] != values[e] || best[e] == nobody))
                totals[e] = values[e], best[e] = in_plane(a, at);
            } else if (counts && (!Config::is_max || best[e] == in_plane(a, own))) {
              totals[e] += z.weight * y.weight * x.weight * values[e];
            }
          });
        });
      });
    });
    if constexpr (Config::divisor != 0)
      unrolled<vector>([&](int e) { totals[e] /= Config::divisor; });
    result.store(own, totals);
    if (selects && a.winners) winners.store(own, best);
  }
};

}  // namespace kernels
