// Who owns what in a printed expression, and how its operands are read and written.
//
// The space has two lists of axes: `along` and `over`. A patch is `width` neighbours on the last
// axis along, by `height` on the last axis over. An operand's patch travels in runs of up to 16
// bytes, whichever of the two ways it lies, and else element by element. So a square patch turns a
// transposed operand in registers. A block has `lanes` threads along by `seats` over, and its tile
// gives each of them `span` by `depth` patches. All of a tile is loaded before any of it is stored.
#pragma once

#include "common/reduce.cuh"
#include "pointwise/functions.cuh"

template <>
struct Words<1> {
  using Type = unsigned char;
};

template <class... T>
struct List;
template <int place, class Types>
struct Pick;
template <int place, class First, class... Rest>
struct Pick<place, List<First, Rest...>> : Pick<place - 1, List<Rest...>> {};
template <class First, class... Rest>
struct Pick<0, List<First, Rest...>> {
  using Type = First;
};

template <int number>
struct Constant {
  static constexpr int value = number;
};

// Calls visit(Constant<i>) for each i from `first` up to `end`.
template <int first, int end, class Visit>
__forceinline__ __device__ void each(Visit visit) {
  if constexpr (first < end) {
    visit(Constant<first>{});
    each<first + 1, end>(visit);
  }
}

// `size` neighbouring elements of any type, as one access.
template <class T, int size>
struct Run {
  using Raw = typename Words<sizeof(T) * size>::Type;
  static constexpr bool is_floating = same_type<Held<T>, float>;
  Raw raw;

  __device__ Held<T> operator[](int element) const {
    if constexpr (is_floating) {
      return Vector<T, size>{raw}[element];
    } else if constexpr (sizeof(T) == 1 && size >= 4) {
      const unsigned word = reinterpret_cast<const unsigned*>(&raw)[element / 4];
      const unsigned byte = word & 0xffu << element % 4 * 8;
      return same_type<T, bool> ? T(byte) : T(byte >> element % 4 * 8);
    } else {
      return reinterpret_cast<const T*>(&raw)[element];
    }
  }

  __device__ static Run pack(const Held<T> (&values)[size]) {
    if constexpr (is_floating) {
      return {Vector<T, size>::pack(values).raw};
    } else {
      Run packed;
      unrolled<size>([&](int e) { reinterpret_cast<T*>(&packed.raw)[e] = values[e]; });
      return packed;
    }
  }

  // A pair of floats that are neighbours in memory is read and written as one integer.
  using Word = typename Pick<sizeof(T) == 4, List<int, long long>>::Type;
  __device__ static Run from_word(Word word) { return {reinterpret_cast<const Raw&>(word)}; }
  __device__ static Word word(float first, float second) {
    const Run both = pack({first, second});
    return reinterpret_cast<const Word&>(both.raw);
  }
};

template <class Config>
struct PointwiseArguments {
  using Index = typename Config::Index;
  void* tensors[Config::operands];
  float scalars[Config::scalar_count + 1];
  // Sizes count patches. Operands with the same strides share a layout.
  Index sizes[Config::rank], strides[Config::stride_count];
  // The second side of an operand's pairs is an operand too, which starts so many elements later.
  Index shifts[Config::operands];
  Index along, over, across, team, pitch;
};

// Operand k's share of a tile, in one thread's registers.
template <class Config, int k>
struct Operand {
  using Index = typename Config::Index;
  using Arguments = PointwiseArguments<Config>;
  using T = typename Pick<k, typename Config::Types>::Type;
  static constexpr int layout = Config::layouts[k] * Config::rank;
  static constexpr int inner_along = Config::rank_along - 1, inner_over = Config::rank - 1;

  static constexpr bool moves(int first, int end) {
    return first < end && (Config::kinds[layout + first] || moves(first + 1, end));
  }
  static constexpr bool moves_along = moves(0, Config::rank_along);
  static constexpr bool moves_over = moves(Config::rank_along, Config::rank);
  static constexpr int width = moves(inner_along, inner_along + 1) ? Config::width : 1;
  static constexpr int height = moves(inner_over, inner_over + 1) ? Config::height : 1;
  static constexpr bool runs_over = Config::ways[k] == 2;
  static constexpr int run = Config::runs[k], runs = width * height / run;
  using Piece = Run<T, run>;

  Piece pieces[Config::depth][Config::span][runs];
  Held<T> values[runs][run];  // of the patch that is being computed

  // A stride of 0 or 1 is compiled in.
  template <int axis>
  __device__ static Index stride(const Arguments& arguments) {
    constexpr int kind = Config::kinds[layout + axis];
    return kind < 2 ? Index(kind) : arguments.strides[layout + axis];
  }

  // Of a patch, by its number in the list that has these axes. Patches that lie `even` distances
  // apart along need no division, so their loads start at once.
  template <int first, int last, int side>
  __device__ static Index offset(const Arguments& arguments, Index number) {
    if constexpr (first == last || (first == 0 && Config::even[k])) {
      return number * side * stride<last>(arguments);
    } else {
      const Index rest = number / arguments.sizes[last];
      const Index own = (number - rest * arguments.sizes[last]) * side * stride<last>(arguments);
      return own + offset<first, last - 1, 1>(arguments, rest);
    }
  }

  __device__ static T* patch(const Arguments& arguments, Index along, Index over) {
    return static_cast<T*>(arguments.tensors[k]) + (Config::shifted[k] ? arguments.shifts[k] : 0) +
           (offset<0, inner_along, Config::width>(arguments, along) +
            offset<Config::rank_along, inner_over, Config::height>(arguments, over));
  }

  __device__ static auto* address(const Arguments& arguments, T* patch, int piece) {
    const int first = piece * run;
    const int i = runs_over ? first / height : first % width;
    const int j = runs_over ? first % height : first / width;
    return reinterpret_cast<typename Piece::Raw*>(patch + i * stride<inner_along>(arguments) +
                                                  j * stride<inner_over>(arguments));
  }

  __device__ static constexpr int element(int i, int j) {
    return runs_over ? i % width * height + j % height : j % height * width + i % width;
  }

  __device__ Held<T> get(int d, int s, int i, int j) const {
    return pieces[d][s][element(i, j) / run][element(i, j) % run];
  }

  __device__ void set(int i, int j, Held<T> value) {
    values[element(i, j) / run][element(i, j) % run] = value;
  }

  __device__ void pack(int d, int s) {
    unrolled<runs>([&](int piece) { pieces[d][s][piece] = Piece::pack(values[piece]); });
  }

  __device__ void load(const Arguments& arguments, int d, int s, T* from) {
    unrolled<runs>([&](int n) { pieces[d][s][n].raw = *address(arguments, from, n); });
  }

  __device__ void store(const Arguments& arguments, int d, int s, T* to) const {
    unrolled<runs>([&](int n) { *address(arguments, to, n) = pieces[d][s][n].raw; });
  }
};

template <class Config, int count>
struct Operands : Operands<Config, count - 1>, Operand<Config, count - 1> {};
template <class Config>
struct Operands<Config, 0> {};

// The kinds are those of REDUCTIONS in expression.py, from 1 on.
template <int kind>
struct Reduction {
  __device__ static float neutral() {
    return kind == 1 ? 0.f : __uint_as_float(kind == 2 ? 0xff800000u : 0x7f800000u);
  }
  __device__ static float of(float a, float b) {
    return kind == 1 ? a + b : kind == 2 ? larger(a, b) : smaller(a, b);
  }

  // Among `count` threads that lie `stride` apart. The whole block calls, and all get the result.
  template <int count, int stride, int threads, int size>
  __device__ static void merge(float (&values)[size]) {
#pragma unroll
    for (int distance = stride; distance < at_most(32, count * stride); distance *= 2) {
      unrolled<size>([&](int e) {
        values[e] = of(values[e], __shfl_xor_sync(whole_warp, values[e], distance));
      });
    }
    if constexpr (count > 1 && count * stride > 32) {
      constexpr int apart = at_least(32, stride), parts = count * stride / apart;
      constexpr int distinct = at_most(32, stride);  // in each warp
      __shared__ float table[size][threads / 32 * distinct];
      const auto slot = [](unsigned thread) { return thread / 32 * distinct + thread % distinct; };
      __syncthreads();
      if (threadIdx.x % 32 < distinct)
        unrolled<size>([&](int e) { table[e][slot(threadIdx.x)] = values[e]; });
      __syncthreads();
      const unsigned first = slot(threadIdx.x - threadIdx.x / apart % parts * apart);
      unrolled<size>([&](int e) {
        values[e] = table[e][first];
        unrolled<parts - 1>([&](int part) {
          values[e] = of(values[e], table[e][first + (part + 1) * (apart / 32 * distinct)]);
        });
      });
    }
  }
};
