// Who owns what in a norm of rows.
//
// A row is the values that are normalised together. `lanes` threads share a chunk of it, which is
// mostly all of it, and each holds `held` vectors. A block has `seats` such sets of lanes, and in
// one turn each takes `unroll` rows. The turns of a sample go round its blocks, which are its
// `parts`. A thread stays with its columns, so their weights and their sums sit in registers.
//
// Where rows are `strided`, as over the channels of a contiguous image, a vector holds one column
// of neighbouring rows, and neighbouring threads have neighbouring seats. If y is `crossed`, and so
// has its rows in one piece, a thread's columns are neighbours too. It then turns its tile in
// registers, and moves `run` columns of one row at a time.
#pragma once

#include "common/reduce.cuh"

enum class Stage { whole, measure, apply };

// Sizes along a vector count vectors.
template <class Index>
struct RowExtents {
  Index samples, rows, length, inner;
  Index values;  // of one row
  Index parts, chunks;
};

// Gives each of `count` threads, which lie `stride` apart, the sums of their values. The whole
// block calls.
template <int threads, int count, int stride, int size>
__device__ void sum_among(float (&values)[size]) {
#pragma unroll
  for (int distance = stride; distance < at_most(32, stride * count); distance *= 2) {
#pragma unroll
    for (int i = 0; i < size; ++i) values[i] += __shfl_xor_sync(whole_warp, values[i], distance);
  }
  if constexpr (count > 1 && stride * count > 32) {
    // A warp has `kept` results. A set of `warps`, which lie `step` apart, add theirs up.
    constexpr int kept = at_most(32, stride), step = stride / kept, reach = stride * count / 32;
    constexpr int warps = reach / step, items = size * kept, sets = threads / 32 / warps;
    __shared__ float of_warp[threads / 32][items], of_set[sets][items];
    const int warp = threadIdx.x / 32, own = threadIdx.x % kept;
    if (threadIdx.x % 32 < kept) {
#pragma unroll
      for (int i = 0; i < size; ++i) of_warp[warp][i * kept + own] = values[i];
    }
    __syncthreads();
    for (int place = threadIdx.x; place < sets * items; place += threads) {
      const int set = place / items, first = set / step * reach + set % step;
      float total = 0.f;
#pragma unroll
      for (int i = 0; i < warps; ++i) total += of_warp[first + i * step][place % items];
      of_set[set][place % items] = total;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < size; ++i)
      values[i] = of_set[warp / reach * step + warp % step][i * kept + own];
  }
}

// The `index`-th run of `size` values, by the widest accesses.
template <int size, class T, class Index>
__device__ void read_run(const T* tensor, Index index, float* values) {
  constexpr int width = at_most(16 / sizeof(T), size);
#pragma unroll
  for (int first = 0; first < size; first += width) {
    const auto piece =
        Vector<T, width>::template load<false>(tensor, index * (size / width) + first / width);
#pragma unroll
    for (int i = 0; i < width; ++i) values[first + i] = piece[i];
  }
}

// One thread's share of its block's turns.
template <class Config>
struct Share {
  using Index = typename Config::Index;
  static constexpr int vector = Config::vector, held = Config::held, unroll = Config::unroll;
  // A vector has `depth` rows by `span` columns.
  static constexpr int depth = Config::strided ? vector : 1, span = vector / depth;
  static constexpr int rows = unroll * depth, columns = held * span;
  static constexpr int per_turn = Config::seats * unroll;

  template <class T>
  struct Tile {
    Vector<T, vector> data[unroll][held];

    // Has the compiler keep the values packed until here, and not as floats from an earlier use.
    __device__ void pin() {
      if constexpr (sizeof(T) == 2 && vector > 1) {
        unsigned* words = reinterpret_cast<unsigned*>(data);
#pragma unroll
        for (int i = 0; i < sizeof(data) / 4; ++i) asm volatile("" : "+r"(words[i]));
      }
    }
  };

  static constexpr bool is_whole = Config::stage == Stage::whole;
  // Backward starts at the end, which L2 may still hold from forward, and reads nothing again.
  static constexpr bool reversed = Config::is_backward && Config::stage != Stage::apply;
  static constexpr bool last_use = Config::is_backward && Config::stage != Stage::measure;

  const RowExtents<Index>& extents;
  Index chunk, part, sample, turn;
  Index origins[unroll];  // where the rows of this turn begin

  __device__ Share(const RowExtents<Index>& extents) : extents(extents) {
    const Index chunks = is_whole ? 1 : extents.chunks, rest = blockIdx.x / chunks;
    chunk = blockIdx.x % chunks;
    sample = rest / extents.parts;
    turn = part = rest % extents.parts;
  }

  __device__ static int lane() {
    return Config::strided ? threadIdx.x / Config::seats : threadIdx.x % Config::lanes;
  }
  __device__ static int seat() {
    return Config::strided ? threadIdx.x % Config::seats : threadIdx.x / Config::lanes;
  }
  template <int size>
  __device__ static void sum_lanes(float (&values)[size]) {
    sum_among<Config::threads, Config::lanes, Config::strided ? Config::seats : 1>(values);
  }

  // The same for all threads that must call `sum_lanes` together.
  __device__ static bool any_of(bool condition) {
    constexpr int reach = Config::lanes * (Config::strided ? Config::seats : 1);
    // Where every warp has all of the block's rows, it need not ask the others.
    constexpr bool has_all = Config::seats <= (Config::strided ? 32 : 1);
    return reach <= 32 || has_all ? __any_sync(whole_warp, condition) : __syncthreads_or(condition);
  }

  __device__ bool has_turn() const { return turn * per_turn < extents.rows; }
  __device__ void next_turn() { turn += extents.parts; }

  // Of the thread's `u`-th set of vectors, and of the `i`-th vector in it.
  __device__ Index row(int u) const { return turn * per_turn + u * Config::seats + seat(); }
  __device__ Index column(int i) const {
    if constexpr (Config::crossed) return (chunk * Config::lanes + lane()) * held + i;
    return (chunk * held + i) * Config::lanes + lane();
  }
  __device__ bool has_row(int u) const { return row(u) < extents.rows; }
  __device__ bool has_column(int i) const {
    if constexpr (Config::crossed) return column(i - i % Config::run) < extents.length;
    return (is_whole && i < held - 1) || column(i) < extents.length;
  }
  __device__ Index row_of_all(int u) const {
    return sample * extents.rows + (reversed ? extents.rows - 1 - row(u) : row(u));
  }
  __device__ Index place(int u, int i) const {
    return origins[u] + column(i) * (Config::strided ? extents.inner : 1);
  }

  __device__ void begin_turn() {
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
      const Index row = row_of_all(u), outer = Config::strided ? row / extents.inner : row;
      origins[u] = row + outer * (extents.length - 1) * (Config::strided ? extents.inner : 1);
    }
  }

  // Which of the thread's rows and columns an element of a vector is in.
  __device__ static constexpr int own_row(int u, int element) { return u * depth + element / span; }
  __device__ static constexpr int own_column(int i, int element) {
    return i * span + element % span;
  }

  // Calls visit(u, i) for each of the thread's vectors.
  template <class Visit>
  __device__ static void each_vector(Visit visit) {
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
#pragma unroll
      for (int i = 0; i < held; ++i) visit(u, i);
    }
  }

  // What lies beyond the tensor, or is absent, is zero.
  template <class T>
  __device__ Tile<T> load(const T* tensor) const {
    Tile<T> tile{};
    each_vector([&](int u, int i) {
      if (tensor && has_row(u) && has_column(i))
        tile.data[u][i] = Vector<T, vector>::template load<last_use>(tensor, place(u, i));
    });
    return tile;
  }

  template <class T>
  __device__ void store(T* tensor, int u, int i, const float (&values)[vector]) const {
    if (tensor && has_row(u) && has_column(i))
      Vector<T, vector>::pack(values).template store<false>(tensor, place(u, i));
  }

  // Calls visit(e, i, place) for each run of a crossed tensor in the thread's `u`-th set of
  // vectors.
  template <class Visit>
  __device__ void each_run(int u, Visit visit) const {
#pragma unroll
    for (int e = 0; e < depth; ++e) {
      const Index first = ((row_of_all(u) * depth + e) * extents.length + column(0)) / Config::run;
#pragma unroll
      for (int i = 0; i < held; i += Config::run) {
        if (has_row(u) && has_column(i)) visit(e, i, first + i / Config::run);
      }
    }
  }

  template <class T>
  __device__ Tile<T> load_crossed(const T* tensor) const {
    Tile<T> tile;
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
      Vector<T, Config::run> runs[depth][held / Config::run] = {};
      each_run(u, [&](int e, int i, Index place) {
        runs[e][i / Config::run] = Vector<T, Config::run>::template load<false>(tensor, place);
      });
#pragma unroll
      for (int i = 0; i < held; ++i) {
        float values[vector];
#pragma unroll
        for (int e = 0; e < vector; ++e) values[e] = runs[e][i / Config::run][i % Config::run];
        tile.data[u][i] = Vector<T, vector>::pack(values);
      }
    }
    return tile;
  }

  template <class T>
  __device__ void store_crossed(T* tensor, const float (&values)[unroll][held][vector]) const {
#pragma unroll
    for (int u = 0; u < unroll; ++u) {
      each_run(u, [&](int e, int i, Index place) {
        float run[Config::run];
#pragma unroll
        for (int k = 0; k < Config::run; ++k) run[k] = values[u][i + k][e];
        Vector<T, Config::run>::pack(run).template store<false>(tensor, place);
      });
    }
  }

  template <class... T>
  __device__ void prefetch(Index turn, const T*... tensors) const {
    Share next = *this;
    next.turn = turn;
    next.begin_turn();
    each_vector([&](int u, int i) {
      if (next.has_row(u) && has_column(i))
        ((tensors ? prefetch_to_l2(tensors + next.place(u, i) * vector) : void()), ...);
    });
  }

  // The thread's values of a tensor with one for each column, from its `set`-th set of those.
  template <class T>
  __device__ void read_columns(const T* tensor, Index set, float absent,
                               float (&values)[columns]) const {
#pragma unroll
    for (int own = 0; own < columns; ++own) values[own] = tensor ? 0.f : absent;
#pragma unroll
    for (int i = 0; i < held; ++i) {
      if (tensor && has_column(i))
        read_run<span>(tensor, set * extents.length + column(i), values + i * span);
    }
  }

  // Adds up all seats' sums, and writes them as the block's own.
  __device__ void write_columns(float* sums, const float (&values)[columns]) const {
    if (!sums) return;
    sums += (sample * extents.parts + part) * extents.values;
#pragma unroll
    for (int i = 0; i < held; ++i) {
      float piece[span];
#pragma unroll
      for (int k = 0; k < span; ++k) piece[k] = values[i * span + k];
      sum_among<Config::threads, Config::seats, Config::strided ? 1 : Config::lanes>(piece);
#pragma unroll
      for (int k = 0; k < span; ++k) {
        if (seat() == 0 && has_column(i)) sums[column(i) * span + k] = piece[k];
      }
    }
  }

  // One lane writes pair_of(own) for each of its rows, as the `index`-th of `count` for that row.
  template <class PairOf>
  __device__ void write_rows(float2* pairs, Index count, Index index, PairOf pair_of) const {
#pragma unroll
    for (int own = 0; own < rows; ++own) {
      if (pairs && lane() == 0 && has_row(own / depth))
        pairs[(row_of_all(own / depth) * depth + own % depth) * count + index] = pair_of(own);
    }
  }

  // How many of a row's values lie in this chunk.
  __device__ float values_in(Index chunk) const {
    constexpr Index most = Config::lanes * columns;
    return min(most, extents.values - chunk * most);
  }

  // The lanes share out what each chunk has left for their rows: visit(own, chunk, pair).
  template <class Visit>
  __device__ void each_partial(const float2* partials, Visit visit) const {
    for (Index other = lane(); other < extents.chunks; other += Config::lanes) {
#pragma unroll
      for (int own = 0; own < rows; ++own) {
        const Index first = (row_of_all(own / depth) * depth + own % depth) * extents.chunks;
        if (has_row(own / depth)) visit(own, other, partials[first + other]);
      }
    }
  }
};
