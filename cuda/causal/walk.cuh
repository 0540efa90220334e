// How a thread walks along a sequence.
//
// A thread owns a `vector` of neighbouring channels, and takes a `strip` of positions at each
// step. It keeps the positions that its taps still reach in registers, so x is read once. A `band`
// is the part of one sequence that it walks without a break. A block has `lanes` threads across
// the channels, in each of its `seats`, and each seat has a band of its own. The blocks that
// share their channels are the members of a `team`, and take the bands in turn.
#pragma once

#include "common/activation.cuh"
#include "common/reduce.cuh"
#include "common/vector.cuh"

template <class Config>
struct CausalArguments {
  const typename Config::Element *x, *initial, *grad_y;
  const typename Config::Weight* weight;
  const typename Config::Bias* bias;
  const unsigned* ids;
  typename Config::Element *y, *grad_x, *grad_initial;
  float* partials;
  typename Config::Index batch, length, batch_units, row_units, bands, depth, team;
};

template <class Config>
struct Walk {
  using Element = typename Config::Element;
  using Index = typename Config::Index;
  using Position = decltype(as_signed(Index()));
  static constexpr int width = Config::width, reach = width - 1;
  static constexpr int vector = Config::vector, strip = Config::strip, lanes = Config::lanes;
  static constexpr Index vectors = Config::channels / vector, sets = (vectors + lanes - 1) / lanes;
  // One load takes a vector of channels, or else a `run` of positions.
  static constexpr int run = Config::channels_last ? 1 : at_most(strip, Config::unit);
  using Piece = Vector<Element, vector * run>;
  using Values = float[vector];

  // The thread's channels of one sample.
  template <class T>
  struct Sequence {
    T* start;
    Position step;

    // Signed, so that the compiler may take a constant distance out of the product.
    __device__ T* at(Position position, int further = 0) const {
      return start + static_cast<long long>(position) * step +
             static_cast<long long>(further) * step;
    }
  };

  struct Strip {
    Piece pieces[strip / run] = {};

    __device__ float operator()(int i, int e) const { return pieces[i / run][i % run + e]; }
  };

  // What a step needs of x. It is loaded a step ahead.
  struct Input {
    Strip x;
    int ids[strip];
  };

  // The strip, after the positions before it. A position outside the sequence has the id -1.
  struct Window {
    Values x[reach + strip];
    int ids[reach + strip];

    __device__ void take(const Input& input) {
      unrolled<strip>([&](int i) {
        ids[reach + i] = input.ids[i];
        unrolled<vector>([&](int e) { x[reach + i][e] = input.x(i, e); });
      });
    }

    __device__ void advance() {
      unrolled<reach>([&](int i) {
        ids[i] = ids[strip + i];
        unrolled<vector>([&](int e) { x[i][e] = x[strip + i][e]; });
      });
    }

    __device__ bool is_live(int i) const { return ids[reach + i] >= 0; }

    __device__ bool counts(int i, int tap) const {
      return is_live(i) && (!Config::packed || ids[i + tap] == ids[reach + i]);
    }

    // Whether every tap of every position counts.
    __device__ bool is_whole() const {
      bool whole = is_live(strip - 1);
      if constexpr (Config::packed)
        unrolled<reach + strip - 1>([&](int i) { whole &= ids[i] == ids[i + 1]; });
      return whole;
    }
  };

  const CausalArguments<Config>& arguments;
  const Index channel = blockIdx.x % sets * lanes + threadIdx.x % lanes;  // In vectors.
  const Index member = blockIdx.x / sets;
  const Position length = arguments.length;
  Values weights[width], bias = {};
  Index sample;
  Position begin, end;

  template <class T>
  __device__ Sequence<T> sequence(T* tensor, Index batch_stride, Index row_stride) const {
    tensor += sample * batch_stride;
    if constexpr (Config::channels_last) return {tensor + channel * vector, Position(row_stride)};
    return {tensor + channel * row_stride, 1};
  }

  template <class T>
  __device__ Sequence<T> dense(T* tensor) const {
    const Index row = Config::channels_last ? Config::channels : arguments.length;
    return sequence(tensor, Config::channels * arguments.length, row);
  }

  __device__ Sequence<const Element> x() const {
    return sequence(arguments.x, arguments.batch_units * Config::unit,
                    arguments.row_units * Config::unit);
  }

  // Where a state has the thread's channels of a position below zero.
  template <class T>
  __device__ T* in_state(T* state, Position position) const {
    return state + (sample * reach + Index(position + reach)) * Config::channels + channel * vector;
  }

  __device__ int id_at(Position position) const {
    if (position < 0 || position >= length) return -1;
    if constexpr (Config::packed) return arguments.ids[sample * arguments.length + position];
    return 0;
  }

  __device__ Strip load(Sequence<const Element> from, Position first) const {
    Strip loaded;
    unrolled<strip / run>([&](int i) {
      if (first + i * run < length)
        loaded.pieces[i] = Piece::template load<false>(from.at(first, i * run), 0);
    });
    return loaded;
  }

  __device__ Input input_at(Position first) const {
    Input input{load(x(), first)};
    unrolled<strip>([&](int i) { input.ids[i] = id_at(first + i); });
    return input;
  }

  // Writes the part of a strip that lies in the band.
  __device__ void store(Sequence<Element> to, Position first, const Values* values) const {
    unrolled<strip / run>([&](int i) {
      float flat[vector * run];
      unrolled<vector * run>([&](int e) { flat[e] = values[i * run + e / vector][e % vector]; });
      const Position position = first + i * run;
      if (begin <= position && position < end)
        Piece::pack(flat).template store<false>(to.at(first, i * run), 0);
    });
  }

  __device__ Window window_before_band() const {
    Window window = {};
    unrolled<reach>([&](int i) {
      const Position position = begin - reach + i;
      // The states belong to the sequence that comes first.
      window.ids[i] = id_at(Config::continued && position < 0 ? 0 : position);
      if (position >= 0) {
        const auto values = Vector<Element, vector>::template load<false>(x().at(position), 0);
        unrolled<vector>([&](int e) { window.x[i][e] = values[e]; });
      } else if constexpr (Config::continued) {
        const Element* values = in_state(arguments.initial, position);
        unrolled<vector>([&](int e) { window.x[i][e] = widen(values[e]); });
      }
    });
    return window;
  }

  // What the activation is given at position i of the strip.
  template <bool whole>
  __device__ void convolve(const Window& window, int i, Values& sums) const {
    unrolled<vector>([&](int e) { sums[e] = bias[e]; });
    unrolled<width>([&](int tap) {
      if (whole || window.counts(i, tap))
        unrolled<vector>([&](int e) { sums[e] += weights[tap][e] * window.x[i + tap][e]; });
    });
  }

  // Calls take(i, value) for the `each` values that a parameter has for each of our channels.
  template <int each, class T, class Take>
  __device__ void read_parameter(const T* parameter, Take take) const {
    constexpr int size = at_most(vector, 16 / sizeof(T)), loads = each * vector / size;
    unrolled<loads>([&](int i) {
      const auto values = Vector<T, size>::template load<false>(parameter, channel * loads + i);
      unrolled<size>([&](int e) { take(i * size + e, values[e]); });
    });
  }

  template <class Visit>
  __device__ void each_band(Visit visit) {
    if (channel >= vectors) return;
    read_parameter<width>(arguments.weight,
                          [&](int i, float value) { weights[i % width][i / width] = value; });
    if (arguments.bias) read_parameter<1>(arguments.bias, [&](int e, float v) { bias[e] = v; });
    const Index bands = arguments.batch * arguments.bands, turn = arguments.team * Config::seats;
    for (Index band = member * Config::seats + threadIdx.x / lanes; band < bands; band += turn) {
      sample = band / arguments.bands;
      begin = band % arguments.bands * arguments.depth;
      end = min(begin + Position(arguments.depth), length);
      visit();
    }
  }
};
