// Rows too odd for wide accesses, on their way through shared memory.
//
// If an operand's rows lie end to end, those of a tile are one aligned piece of memory, whatever
// their length. The whole block moves that piece in vectors, and its threads then pick their own
// elements from the copy. An input has `stages` such copies, so that later tiles are already on
// their way. A result has two: one fills while the other is written out.
#pragma once

#include "pointwise/tile.cuh"

template <class Config, int k>
struct Stage {
  using Index = typename Config::Index;
  using Arguments = PointwiseArguments<Config>;
  using T = typename Operand<Config, k>::T;
  using Chunk = Vector<float, 4>;
  static constexpr int per_chunk = sizeof(Chunk) / sizeof(T);
  static constexpr int chunks = Config::threads * Config::span * Config::width / per_chunk;
  static constexpr int rounds = (chunks + Config::threads - 1) / Config::threads;
  static constexpr int copies = k < Config::inputs ? Config::stages : 2;

  __device__ static Chunk* copy(unsigned turn) {
    __shared__ Chunk memory[copies][chunks];
    return memory[turn % copies];
  }

  __device__ static T* patch(const Arguments& arguments, unsigned turn, int seat, int along) {
    return reinterpret_cast<T*>(copy(turn)) + (seat * int(arguments.along) + along) * Config::width;
  }

  // The tile that starts with the row `first`, and how many elements it has.
  __device__ static T* tile(const Arguments& arguments, Index first) {
    return static_cast<T*>(arguments.tensors[k]) + first * arguments.along * Config::width;
  }
  __device__ static int count(const Arguments& arguments, Index first) {
    const Index rows = min(Index(Config::seats), arguments.over - min(first, arguments.over));
    return rows * arguments.along * Config::width;
  }

  // Calls whole(chunk) for this thread's share of the tile, and rest(element) for that of its end.
  template <class Whole, class Rest>
  __forceinline__ __device__ static void share(int count, Whole whole, Rest rest) {
    unrolled<rounds>([&](int round) {
      const int chunk = round * Config::threads + threadIdx.x;
      if (chunk < count / per_chunk) whole(chunk);
    });
    const int element = count / per_chunk * per_chunk + threadIdx.x;
    if (element < count) rest(element);
  }

  __device__ static void fetch(const Arguments& arguments, Index first, unsigned turn) {
    const T* from = tile(arguments, first);
    Chunk* to = copy(turn);
    share(
        count(arguments, first),
        [&](int i) { to[i].fetch(reinterpret_cast<const float*>(from), i); },
        [&](int e) { reinterpret_cast<T*>(to)[e] = from[e]; });
  }

  __device__ static void flush(const Arguments& arguments, Index first, unsigned turn) {
    T* to = tile(arguments, first);
    const Chunk* from = copy(turn);
    share(
        count(arguments, first), [&](int i) { reinterpret_cast<Chunk*>(to)[i].raw = from[i].raw; },
        [&](int e) { to[e] = reinterpret_cast<const T*>(from)[e]; });
  }
};
