// Depthwise convolution over images.
//
// A thread has `vector` channels, whose weights stay in registers. In each turn it walks down a
// band of rows, over a `strip` of columns. It loads each row once, and holds the sums of all rows
// that its window has begun. A block has `lanes` threads side by side along the channels, for each
// of its `seats`. The turns of a set of channels go round its blocks, which are a `team`.
#include "common/activation.cuh"
#include "common/reduce.cuh"

template <class Config>
struct Depthwise2dArguments {
  using Index = typename Config::Index;
  using Element = typename Config::Element;

  Index batch, channels, height, width, output_height, output_width, top, left;
  Index strips, bands, steps;  // a band has so many steps, each of one stride
  Index team;
  const Element *x, *grad_y;
  Element *y, *grad_x;
  const typename Config::Weight* weight;
  const typename Config::Bias* bias;
  const typename Config::InputBias* input_bias;
  typename Config::Weight* grad_weight;
  typename Config::Bias* grad_bias;
  typename Config::InputBias* grad_input_bias;
  float* partials;  // [member][sum][channel]; the sums are each tap's, the bias's, the input bias's
};

// One channel vector of one sample. Sizes along the channels count vectors.
template <class Config>
struct Plane {
  using Index = typename Config::Index;
  using Piece = Vector<typename Config::Element, Config::vector>;

  int height, width;
  Index origin, step;

  __device__ Plane(Index sample, Index channel, Index channels, int height, int width)
      : height(height), width(width), step(Config::channels_last ? channels : 1) {
    const Index area = Index(height) * width;
    origin = sample * channels * area + channel * (Config::channels_last ? 1 : area);
  }

  __device__ bool has(int row, int column) const {
    return unsigned(row) < unsigned(height) && unsigned(column) < unsigned(width);
  }
  __device__ Index place(int row, int column) const {
    return origin + (Index(row) * width + column) * step;
  }

  // What lies beyond the edge is zero.
  __device__ Piece load(const typename Config::Element* tensor, int row, int column) const {
    return has(row, column) ? Piece::template load<false>(tensor, place(row, column)) : Piece{};
  }
  __device__ void store(typename Config::Element* tensor, int row, int column,
                        const float (&values)[Config::vector]) const {
    if (has(row, column)) Piece::pack(values).template store<false>(tensor, place(row, column));
  }
};

// Calls visit(i) for each i below `count`, as a constant.
template <int count, class Visit>
__device__ void unrolled(Visit visit) {
#pragma unroll
  for (int i = 0; i < count; ++i) visit(i);
}

// What both directions share.
template <class Config>
struct Walk {
  using Index = typename Config::Index;
  using Piece = typename Plane<Config>::Piece;
  static constexpr int vector = Config::vector, strip = Config::strip, lanes = Config::lanes;
  static constexpr int seats = Config::threads / lanes;
  static constexpr int taps = Config::taps_down * Config::taps_across;
  static constexpr int reach_down = (Config::taps_down - 1) * Config::dilation_down;
  static constexpr int reach_across = (Config::taps_across - 1) * Config::dilation_across;

  struct Turn {
    Index sample;
    int band, strip;
  };

  const Depthwise2dArguments<Config>& arguments;
  Index vectors, channel, member;
  bool is_active;
  float weight[taps][vector], input_bias[vector];

  __device__ Walk(const Depthwise2dArguments<Config>& arguments)
      : arguments(arguments), vectors(arguments.channels / vector) {
    const Index sets = (vectors + lanes - 1) / lanes;
    channel = blockIdx.x % sets * lanes + threadIdx.x % lanes;
    member = blockIdx.x / sets;
    is_active = channel < vectors && threadIdx.x < lanes * seats;
    unrolled<vector>([&](int e) {
      input_bias[e] = parameter(arguments.input_bias, e);
      unrolled<taps>([&](int tap) {
        weight[tap][e] =
            is_active ? widen(arguments.weight[(channel * vector + e) * taps + tap]) : 0.f;
      });
    });
  }

  template <class T>
  __device__ float parameter(const T* tensor, int e) const {
    return tensor && is_active ? widen(tensor[channel * vector + e]) : 0.f;
  }

  // The input bias goes only where x is.
  __device__ float biased(Piece piece, int e, bool is_inside) const {
    return arguments.input_bias && is_inside ? piece[e] + input_bias[e] : piece[e];
  }

  __device__ Plane<Config> input(Turn turn) const {
    return {turn.sample, channel, vectors, int(arguments.height), int(arguments.width)};
  }
  __device__ Plane<Config> output(Turn turn) const {
    const int height = arguments.output_height, width = arguments.output_width;
    return {turn.sample, channel, vectors, height, width};
  }

  template <class Visit>
  __device__ void each_turn(Visit visit) const {
    const Index count = is_active ? arguments.batch * arguments.bands * arguments.strips : 0;
#pragma unroll 1
    for (Index i = member * seats + threadIdx.x / lanes; i < count; i += arguments.team * seats) {
      const Index rest = i / arguments.strips;
      visit(Turn{rest / arguments.bands, int(rest % arguments.bands), int(i % arguments.strips)});
    }
  }

  // Calls visit(tap, rows, columns), with the distances of each tap from the first.
  template <class Visit>
  __device__ static void each_tap(Visit visit) {
    unrolled<taps>([&](int tap) {
      visit(tap, tap / Config::taps_across * Config::dilation_down,
            tap % Config::taps_across * Config::dilation_across);
    });
  }
};

// Its strips and bands are those of y. One step reads a stride of rows, and ends one row of y.
template <class Config>
struct Forward : Walk<Config> {
  using Base = Walk<Config>;
  using Base::arguments, Base::vector, Base::strip;
  static constexpr int stride = Config::stride_down, begun = Base::reach_down / stride + 1;
  static constexpr int depth = at_most(stride, Base::reach_down + 1);
  static constexpr int span = (strip - 1) * Config::stride_across + Base::reach_across + 1;

  __device__ void walk(typename Base::Turn turn, const float (&bias)[vector]) const {
    const Plane<Config> x = this->input(turn), y = this->output(turn);
    const int first = turn.band * arguments.steps, own = turn.strip * strip;
    const int end = min(first + int(arguments.steps), y.height) + begun - 1;
    const int top = arguments.top, column = own * Config::stride_across - int(arguments.left);
    typename Base::Piece next[depth][span];
    const auto load = [&](int step) {
      unrolled<depth * span>([&](int i) {
        const int row = step < end ? step * stride - top + i / span : -1;
        next[i / span][i % span] = x.load(arguments.x, row, column + i % span);
      });
    };
    // The latest row comes first.
    float sums[begun][strip][vector] = {};
    load(first);
#pragma unroll 1
    for (int step = first; step < end; ++step) {
      float rows[depth][span][vector];
      unrolled<depth * span>([&](int i) {
        const bool is_inside = x.has(step * stride - top + i / span, column + i % span);
        unrolled<vector>([&](int e) {
          rows[i / span][i % span][e] = this->biased(next[i / span][i % span], e, is_inside);
        });
      });
      load(step + 1);
      unrolled<strip * vector>([&](int i) {
        const int c = i / vector, e = i % vector;
        unrolled<begun - 1>([&](int a) { sums[begun - 1 - a][c][e] = sums[begun - 2 - a][c][e]; });
        sums[0][c][e] = bias[e];
        Base::each_tap([&](int tap, int down, int across) {
          const float value = rows[down % stride][c * Config::stride_across + across][e];
          sums[down / stride][c][e] += value * this->weight[tap][e];
        });
      });
      if (step - (begun - 1) < first) continue;
      unrolled<strip>([&](int c) {
        activate_all<Config::activation, typename Config::Element>(sums[begun - 1][c]);
        y.store(arguments.y, step - (begun - 1), own + c, sums[begun - 1][c]);
      });
    }
  }

  __device__ void run() const {
    float bias[vector];
    unrolled<vector>([&](int e) { bias[e] = this->parameter(arguments.bias, e); });
    this->each_turn([&](typename Base::Turn turn) { walk(turn, bias); });
  }
};

// Its strips and bands are those of x, and begin where a window does. One step reads a row of the
// gradient, which meets each held value of x and of its gradient at the same tap. No padding is
// wider than the window's reach, so every value of the gradient is read.
template <class Config>
struct Backward : Walk<Config> {
  using Base = Walk<Config>;
  using Base::arguments, Base::vector, Base::strip, Base::taps, Base::lanes, Base::seats;
  using Index = typename Config::Index;
  static constexpr int stride = Config::stride_down, held = at_least(stride, Base::reach_down + 1);
  // So many windows that begin before a band, or before a strip, reach into it.
  static constexpr int above = Base::reach_down / stride;
  static constexpr int beside = Base::reach_across / Config::stride_across;
  static constexpr int span = beside + strip / Config::stride_across;

  float totals[taps + 2][vector] = {};

  __device__ void walk(typename Base::Turn turn) {
    const Plane<Config> x = this->input(turn), y = this->output(turn);
    const int top = arguments.top, left = arguments.left;
    const int first = top / stride + turn.band * arguments.steps, start = first * stride - top;
    const int end = min(first + int(arguments.steps), (x.height + top - 1) / stride + 1);
    const int own = turn.strip * strip - left % Config::stride_across;
    const int column = (own + left) / Config::stride_across - beside;
    const auto row_of = [&](int step, int r) {
      const int row = step * stride - top + r;
      return start <= row && row < end * stride - top ? row : -1;
    };
    typename Base::Piece incoming[span], entering[stride][strip];
    const auto load = [&](int step) {
      const int row = step < end ? step : -1;
      unrolled<span>([&](int i) { incoming[i] = y.load(arguments.grad_y, row, column + i); });
      unrolled<stride * strip>([&](int i) {
        const int r = i / strip, c = i % strip;
        entering[r][c] = x.load(arguments.x, row_of(step, held - stride + r), own + c);
      });
    };
    float values[held][strip][vector] = {}, sums[held][strip][vector] = {};
    load(first - above);
#pragma unroll 1
    for (int step = first - above; step < end; ++step) {
      float gradient[span][vector];
      unrolled<span * vector>([&](int i) {
        const int c = i / vector, e = i % vector;
        gradient[c][e] = incoming[c][e];
        const bool is_own = (step >= first || turn.band == 0) && (c >= beside || turn.strip == 0);
        if (arguments.grad_bias && is_own) totals[taps][e] += gradient[c][e];
      });
      unrolled<held * strip * vector>([&](int i) {
        const int r = i / (strip * vector), c = i / vector % strip, e = i % vector;
        if (r < held - stride) {
          values[r][c][e] = values[r + stride][c][e];
          sums[r][c][e] = sums[r + stride][c][e];
        } else {
          const bool is_inside = x.has(row_of(step, r), own + c);
          values[r][c][e] = this->biased(entering[r - (held - stride)][c], e, is_inside);
          sums[r][c][e] = 0.f;
        }
      });
      load(step + 1);
      Base::each_tap([&](int tap, int down, int across) {
        unrolled<span * vector>([&](int i) {
          const int c = (i / vector - beside) * Config::stride_across + across, e = i % vector;
          if (c < 0 || c >= strip) return;
          sums[down][c][e] += gradient[i / vector][e] * this->weight[tap][e];
          totals[tap][e] += gradient[i / vector][e] * values[down][c][e];
        });
      });
      unrolled<stride * strip>([&](int i) {
        const int r = i / strip, c = i % strip, row = row_of(step, r);
        x.store(arguments.grad_x, row, own + c, sums[r][c]);
        if (arguments.grad_input_bias && x.has(row, own + c))
          unrolled<vector>([&](int e) { totals[taps + 1][e] += sums[r][c][e]; });
      });
    }
  }

  // Adds up all seats' totals, a `batch` of them at a time. Each result has some `helpers`.
  __device__ void write_totals() const {
    constexpr int count = (taps + 2) * vector, batch = 8, items = batch * lanes;
    constexpr int helpers = at_most(32, floor_power_of_two(Config::threads / items));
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
        const Index channel = this->channel - threadIdx.x % lanes + item % lanes;
        const bool exists = item < items && own < count && channel < this->vectors;
        float sum = 0.f;
        for (int seat = threadIdx.x % helpers; exists && seat < seats; seat += helpers)
          sum += shared[item / lanes][seat * lanes + item % lanes];
        sum = merge_in_warp<helpers>(Sums{sum, 0.f}).plain;
        const Index row = this->member * (taps + 2) + own / vector;
        if (exists && threadIdx.x % helpers == 0)
          arguments.partials[row * arguments.channels + channel * vector + own % vector] = sum;
      }
    });
  }

  __device__ void run() {
    this->each_turn([&](typename Base::Turn turn) { walk(turn); });
    write_totals();
  }
};

template <class Config, class Pass>
struct Direction {
  using Arguments = Depthwise2dArguments<Config>;
  __device__ static void run(const Arguments& arguments) { Pass{{arguments}}.run(); }
};

namespace kernels {

template <class Config>
using depthwise2d_forward = Direction<Config, Forward<Config>>;
template <class Config>
using depthwise2d_backward = Direction<Config, Backward<Config>>;

}  // namespace kernels

#include "depthwise2d/any_window.cuh"
