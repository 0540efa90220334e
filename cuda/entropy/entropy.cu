// The cross-entropy of each row of logits.
//
// A few lanes own a row. They take its aligned vectors in batches, and the few values at its two
// ends one each. Forward reads the logits once: a lane rescales its sum whenever it meets a larger
// logit. Backward reads them once more, and writes their gradient. Both in one launch find much of
// a row in L2 the second time.
#include "common/activation.cuh"
#include "common/reduce.cuh"

// Of some logits: the largest, and the sum of their exponentials below it. For smoothed labels,
// also the sums of their classes' weights, and of those times the logits.
struct Partial {
  float top, sum, weights, weighted;

  __device__ Partial merge(Partial other) const {
    const float both = fmaxf(top, other.top);
    return {both, sum * exponential(top - both) + other.sum * exponential(other.top - both),
            weights + other.weights, weighted + other.weighted};
  }
  template <class Move>
  __device__ Partial moved(Move move) const {
    return {move(top), move(sum), move(weights), move(weighted)};
  }
};

template <class Config>
struct Row {
  using Index = typename Config::Index;
  using Element = typename Config::Element;
  static constexpr int lanes = Config::lanes, vector = Config::vector, unroll = Config::unroll;

  struct Arguments {
    const Element* logits;
    const unsigned long long* places;
    const float *shares, *weight, *grad_losses;
    float *statistics, *losses;
    Element* grad_logits;
    float smoothing, softcap;
    Index rows, classes;
  };

  const Arguments& a;
  const Index lane, wanted, row, start;

  // The lanes beyond the last row repeat that one, because the whole block merges.
  __device__ Row(const Arguments& a)
      : a(a),
        lane(threadIdx.x % lanes),
        wanted(Index(blockIdx.x) * (Config::threads / lanes) + threadIdx.x / lanes),
        row(min(wanted, a.rows - 1)),
        start(row * a.classes) {}

  __device__ float logit(float raw) const {
    return Config::capped ? tanhf(raw * (1.f / a.softcap)) * a.softcap : raw;
  }
  __device__ float weight_of(Index place) const { return a.weight ? a.weight[place - start] : 1.f; }

  // Calls visit(data, place) for each of the lane's vectors. A place is counted in values.
  template <class Visit>
  __forceinline__ __device__ void each(Visit visit) const {
    const Index end = start + a.classes, first = (start + vector - 1) / vector;
    const Index last = max(end / vector, first), head = min(first * vector, end) - start;
    const Index edge = lane < head ? start + lane : last * vector + (lane - head);
    if (edge < end) visit(Vector<Element, 1>::template load<false>(a.logits, edge), edge);
#pragma unroll 1
    for (Index at = first + lane; at < last; at += unroll * lanes) {
      Vector<Element, vector> batch[unroll];
      unrolled<unroll>([&](int i) {
        if (at + i * lanes < last)
          batch[i] = batch[i].template load<false>(a.logits, at + i * lanes);
      });
      unrolled<unroll>([&](int i) {
        if (at + i * lanes < last) visit(batch[i], (at + i * lanes) * vector);
      });
    }
  }
};

namespace kernels {

template <class Config>
struct entropy_forward {
  using Arguments = typename Row<Config>::Arguments;

  __forceinline__ __device__ static void run(const Arguments& a) {
    const Row<Config> own(a);
    // Starting from the least finite number keeps a logit of -inf from making a NaN.
    Partial seen{-3.4028235e38f, 0.f, 0.f, 0.f};
    own.each([&](auto data, auto place) {
      constexpr int size = decltype(data)::length;
      float logits[size], top = seen.top;
      unrolled<size>([&](int e) { top = fmaxf(top, logits[e] = own.logit(data[e])); });
      seen.sum *= exponential(seen.top - top), seen.top = top;
      unrolled<size>([&](int e) {
        seen.sum += exponential(logits[e] - top);
        if constexpr (Config::smoothed) {
          const float weight = own.weight_of(place + e);
          seen.weights += weight, seen.weighted += weight * logits[e];
        }
      });
    });
    seen = merge_neighbours<Config::lanes>(seen);
    if (own.lane || own.wanted != own.row) return;

    const long long place = a.places[own.row];
    const bool counts = place >= 0 && place < a.classes;
    const float rest = logf(seen.sum),
                logit = own.logit(widen(a.logits[own.start + counts * place]));
    float total = a.shares[own.row], loss = total * (seen.top - logit + rest);
    if constexpr (Config::smoothed) {
      const float each = a.smoothing / a.classes;
      loss = (1.f - a.smoothing) * loss + each * (seen.weights * (seen.top + rest) - seen.weighted);
      total = (1.f - a.smoothing) * total + each * seen.weights;
    }
    a.losses[own.row] = counts ? loss : 0.f;
    float* statistics = a.statistics + 3 * own.row;
    statistics[0] = seen.top, statistics[1] = rest, statistics[2] = total;
  }
};

template <class Config>
struct entropy_backward {
  using Arguments = typename Row<Config>::Arguments;
  using Index = typename Config::Index;

  __forceinline__ __device__ static void run(const Arguments& a) {
    const Row<Config> own(a);
    if (own.wanted != own.row) return;
    const long long place = a.places[own.row];
    const float* statistics = a.statistics + 3 * own.row;
    const float top = statistics[0], scale = statistics[2] * expf(-statistics[1]);
    const float smoothing = Config::smoothed ? a.smoothing : 0.f, each = smoothing / a.classes;
    const float share = (1.f - smoothing) * a.shares[own.row];
    const float incoming = place < 0 ? 0.f : a.grad_losses[own.row];
    const Index label = own.start + Index(place);
    own.each([&](auto data, Index at) {
      constexpr int size = decltype(data)::length;
      float slopes[size];
      unrolled<size>([&](int e) {
        const float logit = own.logit(data[e]), ratio = logit * (1.f / a.softcap);
        float slope = exponential(logit - top) * scale - (label - at == e ? share : 0.f);
        if constexpr (Config::smoothed) slope -= each * own.weight_of(at + e);
        slopes[e] = incoming * (Config::capped ? slope * (1.f - ratio * ratio) : slope);
      });
      data.pack(slopes).template store<false>(a.grad_logits, at / size);
    });
  }
};

template <class Config>
struct entropy_both {
  using Arguments = typename Row<Config>::Arguments;

  __forceinline__ __device__ static void run(const Arguments& a) {
    entropy_forward<Config>::run(a);
    __syncthreads();
    entropy_backward<Config>::run(a);
  }
};

}  // namespace kernels
