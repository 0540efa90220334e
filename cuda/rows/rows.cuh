// The loop of every op that maps the elements of a row, and may sum something over it.
//
// A row is one sample. A block has a few neighbouring rows, with `lanes` threads for each. A long
// row is shared by a team of blocks, one `part` of its vectors for each member; their sums wait in
// memory for rows_total. Rows may be `ragged`, and start or end inside a vector: the first member
// then takes the elements before the first whole vector and after the last, one by one.
//
// What is computed is up to a Pass. It loads an Item of `size` neighbouring elements, and visits
// it, which returns the item's share of the sum. One thread of each row then calls `end_row`.
#pragma once

#include "common/reduce.cuh"
#include "common/vector.cuh"

template <class Index>
struct RowArguments {
  Index rows, length, team, part;
  float* sums;  // [row][member]
  // A launch that has whole sums may also write minus each one and its row's `kl`.
  const float* kl;
  float* elbo;
};

struct Total {
  float value;

  __device__ Total merge(Total other) const { return {value + other.value}; }
  template <class Move>
  __device__ Total moved(Move move) const {
    return {move(value)};
  }
};

template <class Config, class Pass>
struct Rows {
  using Arguments = typename Pass::Arguments;
  using Index = typename Config::Index;
  static constexpr int vector = Config::vector, lanes = Config::lanes, unroll = Config::unroll;

  __device__ static float visit_vectors(const Pass& pass, Index begin, Index end) {
    float sum = 0.f;
#pragma unroll 1
    for (Index first = begin; first < end; first += lanes * unroll) {
      typename Pass::template Item<vector> items[unroll];
#pragma unroll
      for (int i = 0; i < unroll; ++i) {
        if (i == 0 || first + i * lanes < end) pass.load(items[i], first + i * lanes);
      }
      float batch = 0.f;
#pragma unroll
      for (int i = 0; i < unroll; ++i) {
        if (i == 0 || first + i * lanes < end) batch += pass.visit(items[i], first + i * lanes);
      }
      sum += batch;
    }
    return sum;
  }

  // The elements from `start` to `stop` that lie outside the vectors from `first` to `last`.
  __device__ static float visit_edges(const Pass& pass, Index start, Index stop, Index first,
                                      Index last) {
    const Index head = min(first * vector, stop) - start;
    const Index between = first < last ? (last - first) * vector : 0;
    float sum = 0.f;
#pragma unroll 1
    for (Index edge = threadIdx.x % lanes; edge < stop - start - between; edge += lanes) {
      const Index element = start + edge + (edge < head ? 0 : between);
      typename Pass::template Item<1> item;
      pass.load(item, element);
      sum += pass.visit(item, element);
    }
    return sum;
  }

  __device__ static void run(const Arguments& arguments) {
    // Backward starts at the end, which L2 may still hold from forward.
    const Index block = Config::reversed ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    const Index member = block % arguments.team;
    const Index row = block / arguments.team * (Config::threads / lanes) + threadIdx.x / lanes;
    float sum = 0.f, kl = 0.f;
    if (row < arguments.rows) {
      if (arguments.elbo) kl = arguments.kl[row];
      const Pass pass(arguments, row);
      const Index start = row * arguments.length, stop = start + arguments.length;
      const Index first = (start + vector - 1) / vector, last = stop / vector;
      const Index begin = first + member * arguments.part;
      sum = visit_vectors(pass, begin + threadIdx.x % lanes, min(begin + arguments.part, last));
      if (Config::ragged && member == 0) sum += visit_edges(pass, start, stop, first, last);
      if (member == 0 && threadIdx.x % lanes == 0) pass.end_row(row);
    }
    if (arguments.sums) {
      sum = merge_neighbours<lanes>(Total{sum}).value;
      if (row < arguments.rows && threadIdx.x % lanes == 0) {
        arguments.sums[row * arguments.team + member] = sum;
        if (arguments.elbo) arguments.elbo[row] = -(sum + kl);
      }
    }
  }
};
