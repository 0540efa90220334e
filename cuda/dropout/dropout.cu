// Draws the mask that PyTorch's dropout would. hybridops/_ops/dropout/problem.py has the order.
//
// A thread owns `span` eights of elements, and takes two steps of Philox for each. Nothing is read,
// and the mask is written once.
#include "common/vector.cuh"

using Long = unsigned long long;

// Turns counters into random numbers. They share the keys of each round.
template <int count>
__device__ void philox(Long seed, uint4 (&counters)[count]) {
  unrolled<10>([&](unsigned round) {
    const unsigned low = unsigned(seed) + round * 0x9E3779B9u;
    const unsigned high = unsigned(seed >> 32) + round * 0xBB67AE85u;
    unrolled<count>([&](int i) {
      uint4& x = counters[i];
      const Long first = Long(x.x) * 0xD2511F53u, second = Long(x.z) * 0xCD9E8D57u;
      x = {unsigned(second >> 32) ^ x.y ^ low, unsigned(second), unsigned(first >> 32) ^ x.w ^ high,
           unsigned(first)};
    });
  });
}

namespace kernels {

template <class Config>
struct dropout_mask {
  using Index = typename Config::Index;
  struct Arguments {
    unsigned char *mask, *bits;
    float state[9], indirect, share;
    Index eights, streams;
  };

  __device__ static Long word(const Arguments& a, int number) {
    Long found = 0;
    unrolled<3>(
        [&](int i) { found |= Long(unsigned(a.state[3 * number + i])) << Config::piece * i; });
    return number < 2 && a.indirect >= 1.f ? *reinterpret_cast<const Long*>(found) : found;
  }

  // In the lowest bits, `apart` from each other.
  template <int apart>
  __device__ static unsigned kept(uint4 numbers, float share) {
    const auto one = [&](unsigned x) { return unsigned(fmaf(x, 0x1p-32f, 0x1p-33f) < share); };
    return one(numbers.x) | one(numbers.y) << apart | one(numbers.z) << 2 * apart |
           one(numbers.w) << 3 * apart;
  }

  __device__ static void run(const Arguments& a) {
    constexpr int runs = 8 / Config::run, apart = Config::packed ? 1 : 8;
    const Long seed = word(a, 0), start = (word(a, 1) + word(a, 2)) / 4;
    const Index first = Index(blockIdx.x) * (Config::threads * Config::span) + threadIdx.x;
    if (Config::packed && first < 8) a.bits[first] = 1 << first;
    // There is an even number of streams, so the two runs of an eight have their turns together.
    const unsigned period = a.streams / runs;
    unsigned turn = first / period, place = first - Index(turn) * period;
    uint4 numbers[2 * Config::span];
    unrolled<Config::span>([&](int s) {
      unrolled<2>([&](int half) {
        const Long step = start + (runs == 1 ? 2 * turn + half : turn);
        numbers[2 * s + half] = {unsigned(step), unsigned(step >> 32),
                                 runs == 1 ? place : 2 * place + half, 0};
      });
      // A period is shorter than this stride only if all eights lie within it.
      place += Config::threads;
      if (place >= period) place -= period, ++turn;
    });
    philox(seed, numbers);
    unrolled<Config::span>([&](int s) {
      const unsigned low = kept<apart>(numbers[2 * s], a.share);
      const unsigned high = kept<apart>(numbers[2 * s + 1], a.share);
      const Index own = first + s * Config::threads;
      if (own >= a.eights) return;
      if constexpr (Config::packed) {
        a.mask[own] = low | high << 4;
      } else {
        reinterpret_cast<uint2*>(a.mask)[own] = {low, high};
      }
    });
  }
};

}  // namespace kernels
