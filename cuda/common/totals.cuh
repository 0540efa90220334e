// The sums for the gradients of a convolution's parameters, which threads keep in registers.
#pragma once

#include "common/reduce.cuh"
#include "common/vector.cuh"

// Adds up the totals of a block's seats, and writes them as partials[member][sum][channel].
// `own_channel` is the calling thread's, in vectors. Every thread of the block must call this.
// The totals go through shared memory a `batch` at a time, and each result has some `helpers`.
template <class Config, int sums, int vector, class Index>
__device__ void write_totals(const float (&totals)[sums][vector], float* partials, Index member,
                             Index own_channel) {
  constexpr int lanes = Config::lanes, count = sums * vector, batch = 8, items = batch * lanes;
  constexpr int helpers = at_most(32, floor_power_of_two(at_least(Config::threads / items, 1)));
  __shared__ float shared[batch][Config::threads];
  unrolled<(count + batch - 1) / batch>([&](int round) {
    __syncthreads();
    unrolled<batch>([&](int i) {
      const int own = round * batch + i;
      if (own < count) shared[i][threadIdx.x] = totals[own / vector][own % vector];
    });
    __syncthreads();
#pragma unroll 1
    for (int first = 0; first < items; first += Config::threads / helpers) {
      const int item = first + threadIdx.x / helpers, own = round * batch + item / lanes;
      const Index channel = own_channel - threadIdx.x % lanes + item % lanes;
      const bool exists = item < items && own < count && channel < Config::channels / vector;
      float sum = 0.f;
      for (int seat = threadIdx.x % helpers; exists && seat < Config::seats; seat += helpers)
        sum += shared[item / lanes][seat * lanes + item % lanes];
      sum = merge_in_warp<helpers>(Sums{sum, 0.f}).plain;
      const Index row = member * sums + own / vector;
      if (exists && threadIdx.x % helpers == 0)
        partials[row * Config::channels + channel * vector + own % vector] = sum;
    }
  });
}
