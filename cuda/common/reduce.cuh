// Partial results, and how threads and blocks merge them. The order of merging is fixed by the
// launch geometry, so a plan gives the same bits on every run.
#pragma once

#include "common/vector.cuh"

constexpr unsigned whole_warp = 0xffffffffu;

constexpr int floor_power_of_two(int n) { return n < 2 ? 1 : 2 * floor_power_of_two(n / 2); }
constexpr int at_most(int limit, int n) { return n < limit ? n : limit; }

constexpr int at_least(int limit, int n) { return n > limit ? n : limit; }

// Forward: the mean, and the sum of squared distances from it.
struct Moments {
  float count, mean, squares;

  __device__ static Moments from(float count, float2 pair) { return {count, pair.x, pair.y}; }
  __device__ float2 pair() const { return {mean, squares}; }

  // Chan's formula. The grouping keeps an empty side harmless however large the other's mean is.
  __device__ Moments merge(Moments other) const {
    const float total = count + other.count;
    const float distance = other.mean - mean;
    const float step = distance * (count ? other.count * reciprocal(total) : 1.f);
    return {total, mean + step, squares + other.squares + step * (distance * count)};
  }

  template <class Move>
  __device__ Moments moved(Move move) const {
    return {move(count), move(mean), move(squares)};
  }
};

// A thread's Moments of a few channels, by Welford's update a batch at a time: distances are taken
// from the mean so far. Only the first batch measures from a sample, so an outlier there costs no
// more than that batch's few bits.
template <int channels>
struct Accumulator {
  float count, mean[channels], squares[channels], sum[channels];

  __device__ void clear() { *this = {}; }
  // Call this with a batch's first value; then `add` its values, raise `count`, and `settle`.
  __device__ void seed(int own, float value) {
    if (count == 0.f) mean[own] = value;
  }
  __device__ void add(int own, float value) {
    const float distance = value - mean[own];
    sum[own] += distance;
    squares[own] += distance * distance;
  }
  __device__ void settle() {
    const float share = reciprocal(fmaxf(count, 1.f));
#pragma unroll
    for (int own = 0; own < channels; ++own) {
      const float step = sum[own] * share;
      mean[own] += step;
      squares[own] -= sum[own] * step;
      sum[own] = 0.f;
    }
  }
  __device__ Moments of(int own) const { return {count, mean[own], squares[own]}; }
};

// Backward: the sums of the gradient, and of the gradient times the normalised input.
struct Sums {
  float plain, projected;

  __device__ static Sums from(float, float2 pair) { return {pair.x, pair.y}; }
  __device__ float2 pair() const { return {plain, projected}; }
  __device__ Sums merge(Sums other) const {
    return {plain + other.plain, projected + other.projected};
  }

  template <class Move>
  __device__ Sums moved(Move move) const {
    return {move(plain), move(projected)};
  }
};

// The partials of a thread's channels. They have one count, so it travels and divides only once.
template <class Partial, int size>
struct Several {
  Partial each[size];

  __device__ Several merge(const Several& other) const {
    Several merged;
#pragma unroll
    for (int i = 0; i < size; ++i) merged.each[i] = each[i].merge(other.each[i]);
    return merged;
  }

  template <class Move>
  __device__ Several moved(Move move) const {
    float count = 0.f;
    if constexpr (same_type<Partial, Moments>) count = move(each[0].count);
    Several other;
#pragma unroll
    for (int i = 0; i < size; ++i) {
      other.each[i] = Partial::from(count, {move(each[i].pair().x), move(each[i].pair().y)});
    }
    return other;
  }
};

// Within each run of `width` threads of a warp, merges those that lie `stride` apart. The first
// `stride` threads of the run get the results.
template <int width, int stride = 1, class Partial>
__device__ Partial merge_in_warp(Partial partial) {
  constexpr int farthest = floor_power_of_two((width - 1) / stride) * stride;
#pragma unroll
  for (int distance = farthest; distance >= stride && distance < width; distance /= 2) {
    const Partial other =
        partial.moved([&](float v) { return __shfl_down_sync(whole_warp, v, distance, width); });
    if (width % stride == 0 || threadIdx.x % width + distance < width) {
      partial = partial.merge(other);
    }
    if (distance == stride) break;
  }
  return partial;
}

// A pair with all bits set has yet to be written. Arithmetic gives another NaN than this one.
constexpr unsigned unwritten = 0xffffffffu;

// Merges each run of `width` threads, a power of two, into its first thread. The whole block calls.
template <int width, class Partial>
__device__ Partial merge_neighbours(Partial partial) {
  partial = merge_in_warp<at_most(32, width)>(partial);
  if constexpr (width > 32) {
    __shared__ Partial of_warp[32];
    constexpr int warps = width / 32;
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = partial;
    __syncthreads();
    partial = merge_in_warp<warps>(of_warp[threadIdx.x / width * warps + threadIdx.x % warps]);
  }
  return partial;
}

// For each of `items` items, `helpers` neighbouring threads merge load(item, 0..count). Each then
// calls emit(item, total, helper). If it `polls`, it loads a batch until none of it is `unwritten`.
template <int threads, int helpers, int in_flight, bool polls = false, class Index, class Load,
          class Emit>
__device__ void merge_items(int items, Index count, Load load, Emit emit) {
  using Partial = decltype(load(0, count));
  const int helper = threadIdx.x % helpers;
#pragma unroll 1
  for (int first = 0; first < items; first += threads / helpers) {
    const int item = first + threadIdx.x / helpers;
    Partial total{};
#pragma unroll 1
    for (Index start = item < items ? helper : count; start < count; start += helpers * in_flight) {
      Partial batch[in_flight];
      bool waiting;
      do {
        waiting = false;
#pragma unroll
        for (int i = 0; i < in_flight; ++i) {
          batch[i] = start + i * helpers < count ? load(item, start + i * helpers) : Partial{};
          if constexpr (polls) waiting |= __float_as_uint(batch[i].pair().y) == unwritten;
        }
      } while (waiting);
#pragma unroll
      for (int half = in_flight / 2; half; half /= 2) {
#pragma unroll
        for (int i = 0; i < half; ++i) batch[i] = batch[i].merge(batch[i + half]);
      }
      total = total.merge(batch[0]);
    }
    total = merge_neighbours<helpers>(total).moved(
        [](float v) { return __shfl_sync(whole_warp, v, 0, at_most(32, helpers)); });
    if (item < items) emit(item, total, helper);
  }
}
