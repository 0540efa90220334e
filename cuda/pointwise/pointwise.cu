// The two kernels that run a printed expression. tile.cuh defines the words.
//
// pointwise_map gives each block a tile, so every operand crosses memory once. pointwise_rows gives
// a seat a whole row along, and passes over it once for each `phase` of reductions and once more to
// write. A `resident` row waits in registers meanwhile; a longer one is read again, mostly from L2.
//
// Where there are totals, the members of a `team` take the tiles over in turn, and each thread
// keeps its sums in registers. A team of several leaves partial totals, which a second map adds up.
// With `stages` they take turns too. Then the operands that are `staged` pass through shared
// memory, and those that `stay` are loaded once, because a seat meets the same row of them at every
// turn.
//
// The printed `evaluate` computes all values of one element. Each pass calls it, and the compiler
// drops what that pass does not use.
#include "pointwise/staging.cuh"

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
  unsigned turn = 0;
  float largest_angle;
  Operands<Config, operands> held;
  float rows[Config::reduction_count + 1][depth][height];
  float totals[operands][span][width];

  // The lanes of a snug row reach past its end only with their last patch.
  __device__ bool is_in_row(int s) const {
    return (Config::is_snug && s < span - 1) || along + s * lanes < arguments.along;
  }

  __device__ bool exists(int d, int s) const {
    return is_in_row(s) && over + d * seats < arguments.over;
  }

  // A patch past the end is read at the end, so that no load needs a branch.
  template <int k>
  __device__ auto* patch(int d, int s) const {
    const Index own = is_in_row(s) ? along + s * lanes : arguments.along - 1;
    if constexpr (Config::staged[k]) {
      return Stage<Config, k>::patch(arguments, turn, seat, own);
    } else {
      return Own<k>::patch(arguments, own, min(over + d * seats, arguments.over - 1));
    }
  }

  template <class Visit>
  __forceinline__ __device__ static void each_patch(Visit visit) {
    unrolled<depth>([&](int d) { unrolled<span>([&](int s) { visit(d, s); }); });
  }

  // What the printed text calls, for one element in one pass.
  template <int phase, bool has_far_angles>
  struct Element {
    Pointwise& tile;
    const int d, s, i, j;

    __device__ float angle(float x) const {
      if constexpr (phase < 0) tile.largest_angle = fmaxf(tile.largest_angle, fabsf(x));
      return within_a_turn<has_far_angles>(x);
    }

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
        row = tile.is_in_row(s) ? more : row;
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

  template <int k>
  __forceinline__ __device__ void load_operand() {
    each_patch(
        [&](int d, int s) { static_cast<Own<k>&>(held).load(arguments, d, s, patch<k>(d, s)); });
  }

  // Operands that are the same for every row are in L1, so they take no registers between passes.
  template <int phase>
  __forceinline__ __device__ void load() {
    each<0, inputs>([&](auto number) {
      constexpr int k = decltype(number)::value;
      if constexpr (!Config::stays[k] && (phase == 0 || !Config::resident || !Own<k>::moves_over))
        load_operand<k>();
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

  template <int phase, bool has_far_angles = false>
  __forceinline__ __device__ void compute(int d, int s) {
    unrolled<height * width>([&](int e) {
      Config::evaluate(Element<phase, has_far_angles>{*this, d, s, e % width, e / width});
    });
    if constexpr (phase == Config::last_phase)
      each_result<false>([&](auto& result, auto, auto) { result.pack(d, s); });
  }

  template <int phase>
  __forceinline__ __device__ void pass() {
    load<phase>();
    each_patch([&](int d, int s) {
      if constexpr (Config::has_angles) {
        // Phase -1 only looks at the angles. A branch for each would cost as much as its sine.
        largest_angle = 0;
        compute<-1>(d, s);
        if (largest_angle > largest_near_angle) return compute<phase, true>(d, s);
      }
      compute<phase>(d, s);
    });
    if constexpr (phase == Config::last_phase) {
      each_result<false>([&](auto& result, auto k, auto) {
        using Result = Own<decltype(k)::value>;
        each_patch([&](int d, int s) {
          // Inside the branch, the compiler would repeat the divisions of the loads.
          auto* const to = patch<decltype(k)::value>(d, s);
          if (exists(d, s) && (Result::moves_along || along + s * lanes == 0))
            result.store(arguments, d, s, to);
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

  template <int first, int end, class Visit>
  __forceinline__ __device__ static void each_stage(Visit visit) {
    each<first, end>([&](auto k) {
      if constexpr (Config::staged[decltype(k)::value]) visit(Stage<Config, decltype(k)::value>{});
    });
  }

  // One barrier in each turn tells that this tile has arrived, and that the one before is finished.
  template <class Visit>
  __forceinline__ __device__ void walk_in_stages(Index first, Index step, Visit visit) {
    constexpr int ahead = Config::stages - 1;
    const auto fetch = [&](int later) {
      each_stage<0, inputs>(
          [&](auto stage) { stage.fetch(arguments, first + later * step, turn + later); });
      close_batch();
    };
    unrolled<ahead>(fetch);
    along = lane, over = first + seat;
    each<0, inputs>([&](auto k) {
      if constexpr (Config::stays[decltype(k)::value]) load_operand<decltype(k)::value>();
    });
#pragma unroll 1
    for (;; first += step, ++turn) {
      await_fetches<ahead - 1>();
      __syncthreads();
      if (turn)
        each_stage<inputs, operands>(
            [&](auto stage) { stage.flush(arguments, first - step, turn - 1); });
      if (first >= arguments.over) return;
      fetch(ahead);
      over = first + seat;
      visit();
    }
  }

  // Calls visit() for each of the block's tiles.
  template <class Visit>
  __forceinline__ __device__ void walk(Index member, Visit visit) {
    Index first = member * (seats * depth);
    const Index step = arguments.team * (seats * depth);
    each_result<true>([&](auto&, auto k, auto kind) {
      unrolled<span * width>(
          [&](int e) { totals[decltype(k)::value][e / width][e % width] = kind.neutral(); });
    });
    if constexpr (Config::stages > 0) {
      walk_in_stages(first, step, visit);
    } else if constexpr (Config::has_totals) {
#pragma unroll 1
      for (; first < arguments.over; first += step) {
        over = first + seat;
        visit();
      }
    } else {
      over = first + seat;
      visit();
    }
    if constexpr (Config::has_totals) {
      admit_next_launch();
      store_totals(member);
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
