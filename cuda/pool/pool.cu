// BatchNorm with max pooling: each window's winner, and the way back from it. cells.cuh tells who
// owns what.
//
// The input crosses memory once in either kernel; overlapping windows share their loads in L1.
#include "common/activation.cuh"
#include "pool/cells.cuh"

namespace kernels {

// A cell is one stride in each direction, and its window starts `padding` before it.
//
// Where the activation never falls, the winner is the window's largest input, or its smallest if
// the weight is negative, whatever the statistics turn out to be. So one launch `measures` and
// `selects`. Otherwise a first launch measures, and a second compares the activated values.
template <class Config>
class pool_forward : Place<Config> {
  using Base = Place<Config>;
  using Base::arguments, Base::nearest;
  using typename Base::Cell;
  using typename Base::Data;
  using typename Base::Index;
  using typename Base::Taps;
  template <int size>
  using Stack = typename Base::template Stack<size>;
  static constexpr int vector = Config::vector;
  // The window and the cell together, counted from the window's corner.
  static constexpr int rows = at_least(Config::window_y, Config::padding_y + Config::stride_y);
  static constexpr int columns = at_least(Config::window_x, Config::padding_x + Config::stride_x);

  float sign[vector], mean[vector], scale[vector], bias[vector];
  Accumulator<vector> moments;

  struct Values {
    Data at[rows][columns];
  };
  struct Contest {
    float best[vector], winner[vector];
    int tap[vector];
  };

  __device__ static int top(Cell cell) { return cell.row * Config::stride_y - Config::padding_y; }
  __device__ static int left(Cell cell) {
    return cell.column * Config::stride_x - Config::padding_x;
  }
  __device__ static constexpr bool in_pair(int column) {
    return Config::paired && (column == Config::padding_x || column == Config::padding_x + 1);
  }

  __device__ float activated(float x, int own) const {
    return activate<Config::activation>((x - mean[own]) * scale[own] + bias[own]);
  }

  __device__ void prepare() {
#pragma unroll
    for (int own = 0; own < vector; ++own) {
      const Index channel = this->channel + own;
      const float weight = arguments.weight[channel];
      sign[own] = (weight > 0.f) - (weight < 0.f);
      if constexpr (!Config::measures) {
        float2 known;
        if constexpr (Config::frozen) {
          const float shift = arguments.shift ? arguments.shift[channel] : 0.f;
          known = {widen(arguments.running_mean[channel]) - shift,
                   rsqrtf(widen(arguments.running_var[channel]) + arguments.eps)};
          if (this->first_cell == 0 && this->end_cell) arguments.statistics[channel] = known;
        } else {
          known = arguments.statistics[channel];
        }
        mean[own] = known.x;
        scale[own] = weight * known.y;
        bias[own] = arguments.bias[channel];
      }
    }
  }

  __device__ void measure(Data data, int row, int column) {
    const int y = row - Config::padding_y, x = column - Config::padding_x;
    if (Config::measures && y >= 0 && y < Config::stride_y && x >= 0 && x < Config::stride_x) {
#pragma unroll
      for (int own = 0; own < vector; ++own) {
        if (y == 0 && x == 0) moments.seed(own, data[own]);
        moments.add(own, data[own]);
      }
      moments.count += 1.f;
    }
  }

  __device__ void enter(Data data, int tap, bool first, Contest& contest) const {
    if constexpr (!Config::selects) return;
#pragma unroll
    for (int own = 0; own < vector; ++own) {
      const float key = Config::monotonic ? data[own] * sign[own] : activated(data[own], own);
      // As in PyTorch: the first of equals, and the last NaN.
      if (first || key > contest.best[own] || key != key) {
        contest.best[own] = key;
        contest.winner[own] = data[own];
        contest.tap[own] = tap;
      }
    }
  }

  // The same with half the instructions. False if a NaN, or a weight of zero, needs `enter`.
  template <int size>
  __device__ bool take_maximum(const Data (&window)[size], const int (&taps)[size],
                               Contest& contest) const {
    bool settled = true;
#pragma unroll
    for (int own = 0; own < vector; ++own) {
      float best = window[0][own] * sign[own];
#pragma unroll
      for (int place = 1; place < size; ++place) {
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(best) : "f"(window[place][own] * sign[own]));
      }
      contest.winner[own] = best * sign[own];
      contest.tap[own] = taps[size - 1];
#pragma unroll
      for (int place = size - 2; place >= 0; --place) {
        if (window[place][own] == contest.winner[own]) contest.tap[own] = taps[place];
      }
      settled &= best == best && sign[own] != 0.f;
    }
    return settled;
  }

  template <int size>
  __device__ void conclude(Cell cell, const Contest (&contests)[size]) {
    if constexpr (Config::measures) moments.settle();
    if (!Config::selects || !this->in_pooled(cell.row, cell.column)) return;
    const Index offset = this->pooled(cell.sample, cell.row, cell.column);
    unrolled<size>([&](int s) { write(offset + s * this->pooled_step(), contests[s]); });
  }

  __device__ void write(Index offset, const Contest& contest) const {
    float y[vector];
    Taps taps;
#pragma unroll
    for (int own = 0; own < vector; ++own) {
      y[own] = Config::monotonic ? activated(contest.winner[own], own) : contest.best[own];
      taps.of[own] = contest.tap[own];
    }
    if (arguments.y) Data::pack(y).template store<false>(arguments.y, offset);
    if (arguments.winners)
      Data::pack(contest.winner).template store<false>(arguments.winners, offset);
    if (arguments.taps) reinterpret_cast<Taps*>(arguments.taps)[offset] = taps;
  }

  // Calls visit(row, column, y, x) for each place of the window or the cell. A place outside the
  // input moves to the nearest inside, (y, x). That repeats a value, which changes no winner and
  // spares the branches.
  template <class Visit>
  __device__ void each_place(Cell cell, Visit visit) const {
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      const int y = nearest(top(cell) + row, row < Config::padding_y, arguments.height);
#pragma unroll
      for (int column = 0; column < columns; ++column) {
        const int x = left(cell) + column;
        visit(row, column, y,
              in_pair(column) ? x : nearest(x, column < Config::padding_x, arguments.width));
      }
    }
  }

  // The loads of several stacks are in flight together.
  template <int size, int count>
  __device__ void take_small_windows(const Stack<size> (&stacks)[count]) {
    Values data[count][size];
    unrolled<count>([&](int i) {
      each_place(stacks[i].base, [&](int row, int column, int y, int x) {
        unrolled<size>([&](int s) {
          const Index offset = this->input(stacks[i].base.sample, y, x) + s * this->input_step();
          if (!in_pair(column)) {
            data[i][s].at[row][column] = Data::template load<false>(arguments.x, offset);
          } else if (column == Config::padding_x) {
            this->load_pair(offset, data[i][s].at[row][column], data[i][s].at[row][column + 1]);
          }
        });
      });
    });
    unrolled<count>([&](int i) {
      const Cell cell = stacks[i].base;
      Contest contests[size];
      bool settled = true;
      unrolled<size>([&](int s) { settled &= decide(cell, data[i][s], contests[s]); });
      if (!settled) {
        unrolled<size>(
            [&](int s) { scan<false>({cell.sample + s, cell.row, cell.column}, contests[s]); });
      }
      conclude(cell, contests);
    });
  }

  // Also measures. False if it has left the contest to `scan`.
  __device__ bool decide(Cell cell, Values data, Contest& contest) {
    constexpr int size = Config::window_y * Config::window_x;
    Data window[size];
    int taps[size];
    each_place(cell, [&](int row, int column, int y, int x) {
      const int down = y - top(cell), across = x - left(cell);
      const Data value = data.at[row][column];
      if (down == row && across == column) measure(value, row, column);
      if (row >= Config::window_y || column >= Config::window_x) return;
      window[row * Config::window_x + column] = value;
      taps[row * Config::window_x + column] = down * Config::window_x + across;
    });
    if constexpr (Config::monotonic) return !Config::selects || take_maximum(window, taps, contest);
    unrolled<size>([&](int place) { enter(window[place], taps[place], place == 0, contest); });
    return true;
  }

  // One place at a time, for any window.
  template <bool measuring>
  __device__ void scan(Cell cell, Contest& contest) {
    const int first_row = max(-top(cell), 0), first_column = max(-left(cell), 0);
    const int end_row = min(rows, int(arguments.height) - top(cell));
    const int end_column = min(columns, int(arguments.width) - left(cell));
#pragma unroll 1
    for (int row = first_row; row < end_row; ++row) {
#pragma unroll(measuring ? 4 : 1)
      for (int column = first_column; column < end_column; ++column) {
        const Index offset = this->input(cell.sample, top(cell) + row, left(cell) + column);
        const Data data = Data::template load<false>(arguments.x, offset);
        if constexpr (measuring) measure(data, row, column);
        if (row >= Config::window_y || column >= Config::window_x) continue;
        const bool first = row == first_row && column == first_column;
        enter(data, row * Config::window_x + column, first, contest);
      }
    }
  }

  __device__ void take_part() {
    prepare();
    moments.clear();
    if constexpr (static_cast<long long>(rows) * columns <= 16) {
      this->each_batch([&](const auto& stacks) { take_small_windows(stacks); });
    } else {
      this->each_alone(this->first_cell, [&](const Stack<1>(&one)[1]) {
        Contest contest[1];
        scan<true>(one[0].base, contest[0]);
        conclude(one[0].base, contest);
      });
    }
    if constexpr (Config::measures) {
      merge_block<Config>(
          this->width, [&](int own) { return moments.of(own); },
          [&](int slot, Moments total) {
            const Index channel = this->first_channel + slot;
            arguments.partials[channel * arguments.team + this->member] = total.pair();
            if (channel == 0) arguments.counts[this->member] = total.count;
          });
    }
  }

 public:
  using Arguments = PoolArguments<Config>;
  using Base::Base;
  __device__ static void run(const Arguments& arguments) { pool_forward(arguments).take_part(); }
};

// Each value gathers from the windows that chose it, so no two threads write one place.
template <class Config>
class pool_backward : Place<Config> {
  using Base = Place<Config>;
  using Base::arguments, Base::nearest;
  using typename Base::Cell;
  using typename Base::Data;
  using typename Base::Index;
  using typename Base::Taps;
  template <int size>
  using Stack = typename Base::template Stack<size>;
  static constexpr int vector = Config::vector;

  // One direction. A cell is either a stride long, or a single value.
  template <int length, int window, int stride, int padding>
  struct Axis {
    static constexpr int cell = length;
    static constexpr int ahead = (cell - 1 + padding) / stride;
    // How many windows may reach into a cell, and the last of them.
    static constexpr int windows =
        cell == stride ? ahead + 1 + (window - 1 - padding) / stride : (window - 1) / stride + 1;
    __device__ static int last(int index) {
      return cell == stride ? index + ahead : (index + padding) / stride;
    }
    // Where a cell's value lies in the window `back` before the last; it may be outside.
    __device__ static unsigned tap(int index, int inner, int back) {
      return index * cell + inner + padding - (last(index) - back) * stride;
    }
  };
  using Y = Axis<Config::cell_y, Config::window_y, Config::stride_y, Config::padding_y>;
  using X = Axis<Config::cell_x, Config::window_x, Config::stride_x, Config::padding_x>;
  static constexpr bool small = Y::windows * X::windows <= 9;
  static constexpr int windows_unrolled = small ? 9 : 1;

  template <int size>
  struct Item {
    Data x[Y::cell][X::cell][size];
    Data direct[small ? Y::windows : 1][small ? X::windows : 1][size];
    Taps taps[small ? Y::windows : 1][small ? X::windows : 1][size];
  };

  float mean[vector], level[vector], tilt[vector];

  __device__ void prepare() {
    const float share = 1.f / (arguments.batch * arguments.height * arguments.width);
#pragma unroll
    for (int own = 0; own < vector; ++own) {
      const Index channel = this->channel + own;
      const float2 known = arguments.statistics[channel];
      const float factor = arguments.weight[channel] * known.y * share;
      mean[own] = known.x;
      level[own] = arguments.grad_bias[channel] * factor;
      tilt[own] = arguments.grad_weight[channel] * factor * known.y;
    }
  }

  // Calls visit(y, x, offset, exists) for the cell's values; only for the left one of a pair. One
  // that does not exist gets the offset of its neighbour, which spares the loads their branches.
  template <class Visit>
  __device__ void each_value(Cell cell, Visit visit) const {
    unrolled<Y::cell*(Config::paired ? 1 : X::cell)>([&](int place) {
      const int y = place % Y::cell, x = place / Y::cell;
      const int row = cell.row * Y::cell + y, column = cell.column * X::cell + x;
      const Index offset = this->input(cell.sample, y ? nearest(row, false, arguments.height) : row,
                                       x ? nearest(column, false, arguments.width) : column);
      visit(y, x, offset, place == 0 || this->in_input(row, column));
    });
  }

  // The same for the windows that may reach into the cell.
  template <class Visit>
  __device__ void each_window(Cell cell, Visit visit) const {
#pragma unroll windows_unrolled
    for (int up = 0; up < Y::windows; ++up) {
#pragma unroll windows_unrolled
      for (int back = 0; back < X::windows; ++back) {
        const int row = Y::last(cell.row) - up, column = X::last(cell.column) - back;
        const Index offset = this->pooled(cell.sample, nearest(row, up, arguments.pooled_height),
                                          nearest(column, back, arguments.pooled_width));
        visit(up, back, offset, this->in_pooled(row, column));
      }
    }
  }

  template <int size>
  __device__ void load_window(Index offset, Data (&direct)[size], Taps (&taps)[size]) const {
    unrolled<size>([&](int s) {
      direct[s] = Data::template load<false>(arguments.direct, offset + s * this->pooled_step());
      taps[s] = reinterpret_cast<const Taps*>(arguments.taps)[offset + s * this->pooled_step()];
    });
  }

  template <int size>
  __device__ void load(Cell cell, Item<size>& item) const {
    if constexpr (!Config::frozen) {
      each_value(cell, [&](int y, int x, Index first, bool) {
        unrolled<size>([&](int s) {
          const Index offset = first + s * this->input_step();
          if constexpr (Config::paired) {
            this->load_pair(offset, item.x[y][0][s], item.x[y][1][s]);
          } else {
            item.x[y][x][s] = Data::template load<false>(arguments.x, offset);
          }
        });
      });
    }
    if constexpr (small) {
      each_window(cell, [&](int up, int back, Index offset, bool) {
        load_window(offset, item.direct[up][back], item.taps[up][back]);
      });
    }
  }

  template <int size>
  __device__ void write(Cell cell, Item<size>& item) const {
    float sums[Y::cell][X::cell][size][vector] = {};
    each_window(cell, [&](int up, int back, Index offset, bool exists) {
      auto& direct = item.direct[small ? up : 0][small ? back : 0];
      auto& taps = item.taps[small ? up : 0][small ? back : 0];
      if (!small && !exists) return;
      if constexpr (!small) load_window(offset, direct, taps);
      unrolled<Y::cell * X::cell>([&](int place) {
        const int y = place / X::cell, x = place % X::cell;
        const unsigned row = Y::tap(cell.row, y, up), column = X::tap(cell.column, x, back);
        if (row >= Config::window_y || column >= Config::window_x) return;
        const unsigned tap = exists ? row * Config::window_x + column : -1;
        unrolled<size * vector>([&](int i) {
          const int s = i / vector, own = i % vector;
          if (taps[s].of[own] == tap) sums[y][x][s][own] += direct[s][own];
        });
      });
    });
    each_value(cell, [&](int y, int x, Index first, bool exists) {
      if (!exists) return;
      unrolled<size>([&](int s) {
        constexpr int length = Config::paired ? 2 : vector;
        float gradient[length];
        unrolled<length>([&](int i) {
          const int own = Config::paired ? 0 : i, column = Config::paired ? i : x;
          gradient[i] = sums[y][column][s][own];
          if constexpr (!Config::frozen)
            gradient[i] -= level[own] + (item.x[y][column][s][own] - mean[own]) * tilt[own];
        });
        const Index offset = first + s * this->input_step();
        Vector<typename Config::Element, length>::pack(gradient).template store<false>(
            arguments.grad_x, Config::paired ? offset / 2 : offset);
      });
    });
  }

  template <int size, int count>
  __device__ void take(const Stack<size> (&stacks)[count]) const {
    Item<size> items[count];
    unrolled<count>([&](int i) { load(stacks[i].base, items[i]); });
    unrolled<count>([&](int i) { write(stacks[i].base, items[i]); });
  }

  __device__ void take_part() {
    if constexpr (!Config::frozen) prepare();
    this->each_batch([&](const auto& stacks) { take(stacks); });
  }

 public:
  using Arguments = PoolArguments<Config>;
  using Base::Base;
  __device__ static void run(const Arguments& arguments) { pool_backward(arguments).take_part(); }
};

}  // namespace kernels
