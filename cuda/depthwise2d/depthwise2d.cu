// Depthwise convolution over images: the arithmetic. walk.cuh tells who owns what.
//
// A thread holds the sums of all rows that its windows have begun, so every tensor crosses memory
// once. Backward also sums for the parameters, and a small second launch adds the blocks' sums up.
#include "common/activation.cuh"
#include "common/totals.cuh"
#include "depthwise2d/any_window.cuh"
#include "depthwise2d/walk.cuh"

// Its strips and bands are those of y. One step reads a stride of rows, and ends one row of y.
template <class Config>
struct Forward : Walk<Config> {
  using Base = Walk<Config>;
  using Base::arguments, Base::vector, Base::strip, Base::span, Base::stride;
  using Input = Columns<Config, Config::input_run, span, Config::first>;
  using Output = Columns<Config, Config::output_run, strip>;
  static constexpr int begun = Base::reach / stride + 1, depth = at_most(stride, Base::reach + 1);
  static constexpr int own_columns = strip * Config::stride_across, size = strip * vector;

  float bias[vector];

  // The sums move down one place, so that those of the latest row come first.
  __device__ void multiply(const float (&rows)[depth][span][vector],
                           float (&sums)[begun][size]) const {
    unrolled<begun>([&](int later) {
      const int age = begun - 1 - later;
      unrolled<size>([&](int i) { sums[age][i] = age ? sums[age - 1][i] : bias[i % vector]; });
      Base::each_tap([&](int tap, int down, int across) {
        if (down / stride != age) return;
        unrolled<size>([&](int i) {
          const int c = i / vector * Config::stride_across + across - Config::left - Config::first;
          const int e = i % vector;
          if (c >= 0 && c < span) sums[age][i] += rows[down % stride][c][e] * this->weight[tap][e];
        });
      });
    });
  }

  __device__ void walk(typename Base::Leg leg) const {
    const int top = arguments.top, first = leg.first;
    const int last = min(leg.last, int(arguments.output_height));
    // The steps that would read only padding are left out.
    const int begin = max(first, top / stride);
    const int end = min(last + begun - 1, (int(arguments.height) + top - 1) / stride + 1);
    const auto row_of = [&](int step, int r) { return step * stride - top + r; };
    const Input x(this->input(leg), leg.strip * own_columns, 0, row_of(end, 0));
    const Output y(this->output(leg), leg.strip * strip, first, last);

    typename Input::Row next[depth];
    float rows[depth][span][vector], sums[begun][size];
    const auto write = [&](int row, float (&values)[size]) {
      activate_all<Config::activation, typename Config::Element>(values);
      y.store(arguments.y, row, values);
    };
    unrolled<begun * size>([&](int i) { sums[i / size][i % size] = bias[i % vector]; });
    Base::pipeline(
        begin, end,
        [&](int step) {
          unrolled<depth>(
              [&](int r) { x.template prefetch<own_columns>(arguments.x, row_of(step, r)); });
        },
        [&](int step) {
          unrolled<depth>([&](int r) { next[r] = x.load(arguments.x, row_of(step, r)); });
        },
        [&](int step) {
          unrolled<depth * span * vector>([&](int i) {
            const int r = i / (span * vector), c = i / vector % span, e = i % vector;
            rows[r][c][e] = this->biased(next[r](c, e), e, x.has(row_of(step, r), c));
          });
        },
        [&](int step) {
          multiply(rows, sums);
          write(step - (begun - 1), sums[begun - 1]);
        });
    unrolled<begun - 1>([&](int age) { write(end - 1 - age, sums[age]); });
  }

  __device__ void run() {
    unrolled<vector>([&](int e) {
      const float2 affine = arguments.affine_of(min(this->channel, Base::vectors - 1) * vector + e);
      unrolled<Base::taps>([&](int tap) { this->weight[tap][e] *= affine.x; });
      bias[e] = affine.y;
    });
    this->each_leg([&](typename Base::Leg leg) { walk(leg); });
    admit_next_launch();
  }
};

// Its strips and bands are those of x. One step reads a row of the gradient, which meets each held
// value of x and of its gradient at the same tap.
template <class Config>
struct Backward : Walk<Config> {
  using Base = Walk<Config>;
  using Base::arguments, Base::vector, Base::strip, Base::span, Base::stride, Base::taps;
  using Base::lanes, Base::seats;
  using Index = typename Config::Index;
  using Input = Columns<Config, Config::input_run, strip>;
  using Output = Columns<Config, Config::output_run, span, Config::first>;
  // Of the rows that are held, a step takes in the last `stride`. The others are `kept`.
  static constexpr int held = at_least(stride, Base::reach + 1), kept = held - stride;
  static constexpr int own_columns = strip / Config::stride_across, size = strip * vector;

  float totals[taps + 2][vector] = {};

  __device__ void walk(typename Base::Leg leg) {
    const int top = arguments.top, first = top / stride + leg.first;
    const int last = top / stride + leg.last, end = min(last, int(arguments.output_height));
    // Windows that begin above the band reach into it.
    const int begin = min(max(first - Base::reach / stride, 0), end);
    const auto row_of = [&](int step, int r) { return step * stride - top + r; };
    const Input x(this->input(leg), leg.strip * strip, row_of(first, 0), row_of(last, 0));
    const Output y(this->output(leg), leg.strip * own_columns, 0, end);

    typename Output::Row incoming;
    typename Input::Row entering[stride];
    float gradient[span][vector], values[held][size], sums[held][size] = {};
    const auto hold = [&](int r, int row, const typename Input::Row& loaded) {
      unrolled<size>([&](int i) {
        const int c = i / vector, e = i % vector;
        values[r][i] = this->biased(loaded(c, e), e, x.has(row, c));
      });
    };
    const auto write = [&](int row, const float (&sum)[size]) {
      x.store(arguments.grad_x, row, sum);
      unrolled<size>([&](int i) {
        if (arguments.grad_input_bias && x.has(row, i / vector))
          totals[taps + 1][i % vector] += sum[i];
      });
    };
    unrolled<kept>(
        [&](int r) { hold(r + stride, row_of(begin, r), x.load(arguments.x, row_of(begin, r))); });
    Base::pipeline(
        begin, end,
        [&](int step) {
          y.template prefetch<own_columns>(arguments.grad_y, step);
          unrolled<stride>([&](int r) { x.prefetch(arguments.x, row_of(step, kept + r)); });
        },
        [&](int step) {
          incoming = y.load(arguments.grad_y, step);
          unrolled<stride>(
              [&](int r) { entering[r] = x.load(arguments.x, row_of(step, kept + r)); });
        },
        [&](int step) {
          unrolled<span * vector>(
              [&](int i) { gradient[i / vector][i % vector] = incoming(i / vector, i % vector); });
          unrolled<held * size>([&](int i) {
            const int r = i / size, k = i % size;
            sums[r][k] = r < kept ? sums[r + stride][k] : 0.f;
            if (r < kept) values[r][k] = values[r + stride][k];
          });
          unrolled<stride>([&](int r) { hold(kept + r, row_of(step, kept + r), entering[r]); });
        },
        [&](int step) {
          if (arguments.grad_bias)
            add_to_bias(gradient, step >= first || leg.first == 0,
                        leg.strip == arguments.strips - 1);
          multiply(gradient, values, sums);
          unrolled<stride>([&](int r) { write(row_of(step, r), sums[r]); });
        });
    unrolled<kept>([&](int r) { write(row_of(end, r), sums[r + stride]); });
    // No window lies on the rows after those.
    const float zeros[size] = {};
    unrolled<stride - 1>([&](int r) { write(row_of(end, kept + r), zeros); });
  }

  // The last strip also counts the windows that begin after it.
  __device__ void add_to_bias(const float (&gradient)[span][vector], bool is_own, bool is_last) {
    unrolled<vector>([&](int e) {
      float own = 0.f, after = 0.f;
      unrolled<span + Config::first>(
          [&](int c) { (c < own_columns ? own : after) += gradient[c - Config::first][e]; });
      totals[taps][e] += is_own ? (is_last ? own + after : own) : 0.f;
    });
  }

  __device__ void multiply(const float (&gradient)[span][vector], const float (&values)[held][size],
                           float (&sums)[held][size]) {
    unrolled<span * vector>([&](int i) {
      const int window = (i / vector + Config::first) * Config::stride_across - Config::left;
      const int e = i % vector;
      Base::each_tap([&](int tap, int down, int across) {
        const int c = window + across;
        if (c < 0 || c >= strip) return;
        sums[down][c * vector + e] += gradient[i / vector][e] * this->weight[tap][e];
        totals[tap][e] += gradient[i / vector][e] * values[down][c * vector + e];
      });
    });
  }

  __device__ void run() {
    this->each_leg([&](typename Base::Leg leg) { walk(leg); });
    admit_next_launch();
    write_totals<Config>(totals, arguments.partials, this->member, this->channel);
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
