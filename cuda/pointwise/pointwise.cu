// The two kernels that run a printed expression. tile.cuh defines the words.
//
// pointwise_map gives each block a tile, so every operand crosses memory once. pointwise_rows gives
// a seat a whole row along, and passes over it once for each `phase` of reductions and once more to
// write. A `resident` row waits in registers meanwhile; a longer one is read again, mostly from L2.
//
// Where there are totals, the members of a `team` take the tiles over in turn, and each thread
// keeps its sums in registers. A team of several leaves partial totals, which a second map adds up.
//
// The printed `evaluate` computes all values of one element. Each pass calls it, and the compiler
// drops what that pass does not use.
#include "pointwise/tile.cuh"

template <class Config>
struct Pointwise {
  using Index = typename Config::Index;
  using Arguments = PointwiseArguments<Config>;
  static constexpr int width = Config::width, height = Config::height;
  static constexpr int lanes = Config::lanes, seats = Config::seats;
  static constexpr int span = Config::span, depth = Config::depth;
  static constexpr int inputs = Config::inputs, operands = Config::operands;
  // How many threads apart two neighbours are.
  static constexpr int lane_step = Config::leads_along ? 1 : seats;
  static constexpr int seat_step = Config::leads_along ? lanes : 1;
  template <int k>
  using Own = Operand<Config, k>;

  const Arguments& arguments;
  const Index lane = threadIdx.x / lane_step % lanes, seat = threadIdx.x / seat_step % seats;
  // The numbers of the thread's first patch.
  Index along, over;
  Operands<Config, operands> held;
  float rows[Config::reduction_count + 1][depth][height];
  float totals[operands][span][width];

  __device__ bool exists(int d, int s) const {
    return along + s * lanes < arguments.along && over + d * seats < arguments.over;
  }

  // A patch past the end is read at the end, so that no load needs a branch.
  template <int k>
  __device__ auto* patch(int d, int s) const {
    return Own<k>::patch(arguments, min(along + s * lanes, arguments.along - 1),
                         min(over + d * seats, arguments.over - 1));
  }

  template <class Visit>
  __forceinline__ __device__ static void each_patch(Visit visit) {
    unrolled<depth>([&](int d) { unrolled<span>([&](int s) { visit(d, s); }); });
  }

  // What the printed text calls, for one element in one pass.
  template <int phase>
  struct Element {
    Pointwise& tile;
    const int d, s, i, j;

    template <int k>
    __device__ auto input() const {
      return static_cast<Own<k>&>(tile.held).get(d, s, i, j);
    }

    __device__ float scalar(int number) const { return tile.arguments.scalars[number]; }

    template <int number>
    __device__ float reduction(float term) const {
      constexpr int own_phase = Config::phases[number];
      float& row = tile.rows[number][d][j];
      if constexpr (own_phase == phase) {
        const float more = Reduction<Config::reductions[number]>::of(row, term);
        row = tile.along + s * lanes < tile.arguments.along ? more : row;
      }
      return row;
    }

    template <int k, class Value>
    __device__ void result(Value value) const {
      constexpr int kind = Config::totals[k];
      if constexpr (phase == Config::last_phase && kind > 0) {
        float& total = tile.totals[k][s][i];
        total = tile.exists(d, s) ? Reduction<kind>::of(total, value) : total;
      } else if constexpr (phase == Config::last_phase) {
        static_cast<Own<k>&>(tile.held).set(i, j, value);
      }
    }
  };

  // Operands that are the same for every row are in L1, so they take no registers between passes.
  template <int phase>
  __forceinline__ __device__ void load() {
    each<0, inputs>([&](auto k) {
      using Input = Own<decltype(k)::value>;
      if constexpr (phase == 0 || !Config::resident || !Input::moves_over) {
        each_patch([&](int d, int s) {
          static_cast<Input&>(held).load(arguments, d, s, patch<decltype(k)::value>(d, s));
        });
      }
    });
  }

  template <bool is_total, class Visit>
  __forceinline__ __device__ void each_result(Visit visit) {
    each<inputs, operands>([&](auto k) {
      constexpr int kind = Config::totals[decltype(k)::value];
      if constexpr ((kind > 0) == is_total)
        visit(static_cast<Own<decltype(k)::value>&>(held), k, Reduction<kind>{});
    });
  }

  template <int phase>
  __forceinline__ __device__ void pass() {
    load<phase>();
    each_patch([&](int d, int s) {
      unrolled<height * width>(
          [&](int e) { Config::evaluate(Element<phase>{*this, d, s, e % width, e / width}); });
      if constexpr (phase == Config::last_phase)
        each_result<false>([&](auto& result, auto, auto) { result.pack(d, s); });
    });
    if constexpr (phase == Config::last_phase) {
      each_result<false>([&](auto& result, auto k, auto) {
        using Result = Own<decltype(k)::value>;
        each_patch([&](int d, int s) {
          if (exists(d, s) && (Result::moves_along || along + s * lanes == 0))
            result.store(arguments, d, s, patch<decltype(k)::value>(d, s));
        });
      });
    }
  }

  template <int phase, class Visit>
  __forceinline__ __device__ void each_row(Visit visit) {
    each<0, Config::reduction_count>([&](auto n) {
      constexpr int number = decltype(n)::value, own_phase = Config::phases[number];
      if constexpr (own_phase == phase)
        unrolled<depth>(
            [&](int d) { visit(rows[number][d], Reduction<Config::reductions[number]>{}); });
    });
  }

  __forceinline__ __device__ void pass_over_rows() {
    each<0, Config::last_phase + 1>([&](auto number) {
      constexpr int phase = decltype(number)::value;
      each_row<phase>(
          [](auto& row, auto kind) { unrolled<height>([&](int j) { row[j] = kind.neutral(); }); });
      along = lane;
      if constexpr (Config::resident) {
        pass<phase>();
      } else {
#pragma unroll 1
        for (; along < arguments.along; along += lanes * span) pass<phase>();
      }
      each_row<phase>([](auto& row, auto kind) {
        kind.template merge<lanes, lane_step, Config::threads>(row);
      });
    });
  }

  // Seats that `keep` different places cannot merge, and each leaves partial totals of its own.
  __forceinline__ __device__ void store_totals(Index member) {
    const Index slot = Config::keeps ? member * seats + seat : member;
    const bool writes = Config::keeps ? slot < arguments.over : seat == 0;
    each_result<true>([&](auto& result, auto k, auto kind) {
      unrolled<span>([&](int s) {
        float (&sums)[width] = totals[decltype(k)::value][s];
        if constexpr (!Config::keeps) kind.template merge<seats, seat_step, Config::threads>(sums);
        unrolled<width>([&](int i) { result.set(i, 0, sums[i]); });
        result.pack(0, s);
        if (writes && along + s * lanes < arguments.along)
          result.store(arguments, 0, s, patch<decltype(k)::value>(0, s) + slot * arguments.pitch);
      });
    });
  }

  // Calls visit() for each of the block's tiles.
  template <class Visit>
  __forceinline__ __device__ void walk(Index member, Visit visit) {
    Index first = member * (seats * depth);
    if constexpr (Config::has_totals) {
      each_result<true>([&](auto&, auto k, auto kind) {
        unrolled<span * width>(
            [&](int e) { totals[decltype(k)::value][e / width][e % width] = kind.neutral(); });
      });
#pragma unroll 1
      for (; first < arguments.over; first += arguments.team * (seats * depth)) {
        over = first + seat;
        visit();
      }
      admit_next_launch();
      store_totals(member);
    } else {
      over = first + seat;
      visit();
    }
  }
};

namespace kernels {

template <class Config>
struct pointwise_map {
  using Index = typename Config::Index;
  using Arguments = PointwiseArguments<Config>;

  __forceinline__ __device__ static void run(const Arguments& arguments) {
    // Neighbouring blocks are neighbours in memory. One list alone needs no division.
    constexpr bool is_flat = Config::seats == 1 && Config::leads_along && !Config::has_totals &&
                             !Operand<Config, Config::operands - 1>::moves_over;
    const Index block = blockIdx.x, fast = Config::leads_along ? arguments.across : arguments.team;
    const Index outer = is_flat ? 0 : block / fast, inner = block - outer * fast;
    Pointwise<Config> tile{arguments};
    tile.along = (Config::leads_along ? inner : outer) * (Config::lanes * Config::span) + tile.lane;
    tile.walk(Config::leads_along ? outer : inner, [&] { tile.template pass<0>(); });
  }
};

template <class Config>
struct pointwise_rows {
  using Arguments = PointwiseArguments<Config>;

  __forceinline__ __device__ static void run(const Arguments& arguments) {
    Pointwise<Config> tile{arguments};
    tile.along = tile.lane;
    tile.walk(blockIdx.x, [&] { tile.pass_over_rows(); });
  }
};

}  // namespace kernels
