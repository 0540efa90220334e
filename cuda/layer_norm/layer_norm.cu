// LayerNorm and RMSNorm: the arithmetic. share.cuh tells who owns what.
//
// A row waits in registers for its sums, so every tensor crosses memory once. Backward also sums
// each column, and a small second launch makes the parameters' gradients from that. A row of
// several chunks is read twice: Stage::measure leaves partials, and Stage::apply merges them.
#include "common/activation.cuh"
#include "layer_norm/share.cuh"

enum class Kind { layer, rms, unit };

// In backward, `Input` is the type of the total.
template <class Config>
struct LayerNormArguments : RowExtents<typename Config::Index> {
  float eps, factor = 1.f;
  const typename Config::Input* x;
  const typename Config::Residual* residual;
  const typename Config::InputBias* input_bias;
  const typename Config::Weight* weight;
  const typename Config::Bias* bias;
  const typename Config::Scale* scale;
  const typename Config::Shift* shift;
  const typename Config::Result* grad_y;
  const typename Config::Total* grad_total;
  typename Config::Result* y;
  typename Config::Total* total;
  typename Config::Element* grad_x;
  typename Config::Residual* grad_residual;
  typename Config::InputBias* grad_input_bias;
  typename Config::Weight* grad_weight;
  typename Config::Bias* grad_bias;
  typename Config::Scale* grad_scale;
  typename Config::Shift* grad_shift;
  float2* statistics;                    // [row]
  float2* partials;                      // [row][chunk]
  float *plains, *projections, *drifts;  // [sample][part][column]
};

// What both directions share. The scale and the shift become part of the weight and the bias.
template <class Config>
struct Columns : Share<Config> {
  using Base = Share<Config>;
  using Base::columns;

  const LayerNormArguments<Config>& arguments;
  float input_bias[columns], weight[columns], bias[columns];

  // The first turn's data is on its way while the weights are.
  __device__ Columns(const LayerNormArguments<Config>& arguments)
      : Base(arguments), arguments(arguments) {
    if constexpr (Config::prefetches) prefetch(this->turn);
    float scale[columns], shift[columns];
    this->read_columns(arguments.input_bias, 0, 0.f, input_bias);
    this->read_columns(arguments.weight, 0, 1.f, weight);
    this->read_columns(arguments.bias, 0, 0.f, bias);
    this->read_columns(arguments.scale, this->sample, 1.f, scale);
    this->read_columns(arguments.shift, this->sample, 0.f, shift);
#pragma unroll
    for (int own = 0; own < columns; ++own) {
      weight[own] *= scale[own];
      bias[own] = arguments.bias ? bias[own] * scale[own] + shift[own] : shift[own];
    }
  }

  __device__ void prefetch(typename Config::Index turn) const {
    const auto* gradient = Config::crossed ? nullptr : arguments.grad_y;
    Base::prefetch(turn, arguments.x, arguments.residual, gradient, arguments.grad_total);
  }

  __device__ void prefetch_next() const {
    if constexpr (Config::prefetches) prefetch(this->turn + arguments.parts);
  }

  __device__ float biased(float x, int own) const {
    return arguments.input_bias ? x + input_bias[own] : x;
  }

  __device__ static float normal(float total, float2 statistics) {
    return (Config::kind == Kind::layer ? total - statistics.x : total) * statistics.y;
  }
};

template <class Config>
struct Forward : Columns<Config> {
  using Base = Columns<Config>;
  using Base::arguments, Base::rows, Base::vector, Base::own_row, Base::own_column;
  static constexpr bool centres = Config::kind == Kind::layer;

  float totals[Config::unroll][Config::held][vector];
  float mean[rows], squares[rows];

  // A total that is written is normalised as it was rounded, which is how backward will see it.
  __device__ void load_totals() {
    this->begin_turn();
    const auto x = this->load(arguments.x);
    const auto residual = this->load(arguments.residual);
    this->prefetch_next();
    Base::each_vector([&](int u, int i) {
      auto& total = totals[u][i];
#pragma unroll
      for (int e = 0; e < vector; ++e) {
        total[e] = this->biased(x.data[u][i][e] * arguments.factor, own_column(i, e));
        if (arguments.residual) total[e] += residual.data[u][i][e];
      }
      if (!arguments.residual) return;
      if (Config::stage != Stage::measure) this->store(arguments.total, u, i, total);
      const auto rounded = Vector<typename Config::Total, vector>::pack(total);
#pragma unroll
      for (int e = 0; e < vector; ++e) total[e] = rounded[e];
    });
  }

  // Calls visit(own, count, mean, squares) for each value, or for each chunk's partial.
  template <class Visit>
  __device__ void each_piece(Visit visit) const {
    if constexpr (Config::stage == Stage::apply) {
      this->each_partial(arguments.partials, [&](int own, auto chunk, float2 pair) {
        visit(own, this->values_in(chunk), pair.x, pair.y);
      });
    } else {
      Base::each_vector([&](int u, int i) {
        if (!this->has_column(i)) return;
#pragma unroll
        for (int e = 0; e < vector; ++e) visit(own_row(u, e), 1.f, totals[u][i][e], 0.f);
      });
    }
  }

  // Sums the distances from the mean so far. Tells whether that was too far off for the squares.
  __device__ bool refine(float share) {
    float sums[(1 + centres) * rows] = {};
    each_piece([&](int own, float count, float value, float within) {
      const float distance = value - mean[own];
      sums[own] += count * distance * distance;
      if constexpr (Config::stage == Stage::apply) sums[own] += within;
      if constexpr (centres) sums[rows + own] += count * distance;
    });
    Base::sum_lanes(sums);
    bool cancels = false;
#pragma unroll
    for (int own = 0; own < rows; ++own) {
      squares[own] = sums[own];
      if constexpr (centres) {
        const float step = sums[rows + own] * share, spread = sums[own] - sums[rows + own] * step;
        cancels |= !(sums[rows + own] * step <= spread);
        mean[own] += step;
        squares[own] = spread < 0.f ? 0.f : spread;
      }
    }
    return centres && Base::any_of(cancels);
  }

  // Most rows have a mean that is smaller than their spread, and need only one round.
  __device__ void measure(float share) {
#pragma unroll
    for (int own = 0; own < rows; ++own) mean[own] = 0.f;
    if (refine(share)) refine(share);
  }

  __device__ float2 statistics_of(int own, float share) const {
    if constexpr (Config::kind == Kind::unit) {
      const float length = sqrtf(squares[own]);
      return length < arguments.eps ? float2{0.f, 1.f / arguments.eps} : float2{1.f, 1.f / length};
    } else {
      return {mean[own], rsqrtf(squares[own] * share + arguments.eps)};
    }
  }

  // The results take the place of the totals.
  __device__ void apply(float share) {
    float2 statistics[rows];
#pragma unroll
    for (int own = 0; own < rows; ++own) statistics[own] = statistics_of(own, share);
    Base::each_vector([&](int u, int i) {
      auto& y = totals[u][i];
#pragma unroll
      for (int e = 0; e < vector; ++e) {
        const int own = own_column(i, e);
        const float normal = Base::normal(y[e], statistics[own_row(u, e)]);
        y[e] = normal * this->weight[own] + this->bias[own];
      }
      activate_all<Config::activation, typename Config::Result>(y);
      if constexpr (!Config::crossed) this->store(arguments.y, u, i, y);
    });
    if constexpr (Config::crossed) this->store_crossed(arguments.y, totals);
    if (this->chunk == 0)
      this->write_rows(arguments.statistics, 1, 0, [&](int own) { return statistics[own]; });
  }

  __device__ void run() {
    constexpr bool measures = Config::stage == Stage::measure;
    const float share = 1.f / (measures ? this->values_in(this->chunk) : float(arguments.values));
#pragma unroll 1
    for (; this->has_turn(); this->next_turn()) {
      load_totals();
      measure(share);
      if constexpr (measures) {
        this->write_rows(arguments.partials, arguments.chunks, this->chunk,
                         [&](int own) { return float2{mean[own], squares[own]}; });
      } else {
        apply(share);
      }
    }
  }
};

template <class Config>
struct Backward : Columns<Config> {
  using Base = Columns<Config>;
  using Base::arguments, Base::rows, Base::columns, Base::vector, Base::own_row, Base::own_column;
  static constexpr bool centres = Config::kind == Kind::layer;

  typename Base::template Tile<typename Config::Input> x;
  typename Base::template Tile<typename Config::Result> incoming;
  typename Base::template Tile<typename Config::Gated> gradient;
  typename Base::template Tile<typename Config::Total> flowing;
  float statistics[2 * rows];
  // Of the weighted gradient: for each row its product with the normal values, and then itself.
  float sums[(1 + centres) * rows];
  float plain[columns] = {}, projected[columns] = {}, drift[columns] = {};

  __device__ float normal(int u, int i, int e) const {
    const float* known = statistics + 2 * own_row(u, e);
    return Base::normal(this->biased(x.data[u][i][e], own_column(i, e)), {known[0], known[1]});
  }

  __device__ void load_turn() {
    constexpr int per_vector = 2 * Base::depth;
    this->begin_turn();
    x = this->load(arguments.x);
    if constexpr (Config::crossed) {
      incoming = this->load_crossed(arguments.grad_y);
    } else {
      incoming = this->load(arguments.grad_y);
    }
    flowing = this->load(arguments.grad_total);
#pragma unroll
    for (int i = 0; i < 2 * rows; ++i) statistics[i] = 0.f;
#pragma unroll
    for (int u = 0; u < Config::unroll; ++u) {
      const float* known = reinterpret_cast<const float*>(arguments.statistics);
      if (this->has_row(u))
        read_run<per_vector>(known, this->row_of_all(u), statistics + u * per_vector);
    }
    this->prefetch_next();
  }

  // The gradient goes through the activation once, and is kept as precise as PyTorch's is.
  __device__ void accumulate() {
#pragma unroll
    for (float& sum : sums) sum = 0.f;
    Base::each_vector([&](int u, int i) {
      float gated[vector];
#pragma unroll
      for (int e = 0; e < vector; ++e) {
        const int own = own_column(i, e);
        const float value = normal(u, i, e), before = value * this->weight[own] + this->bias[own];
        gated[e] = backpropagate<Config::activation>(before, incoming.data[u][i][e]);
        plain[own] += gated[e];
        projected[own] += gated[e] * value;
        if constexpr (Config::stage != Stage::apply) {
          const float weighted = gated[e] * this->weight[own];
          sums[own_row(u, e)] += weighted * value;
          if constexpr (centres) sums[rows + own_row(u, e)] += weighted;
        }
      }
      if constexpr (Config::activation == Activation::none) {
        gradient.data[u][i] = incoming.data[u][i];
      } else {
        gradient.data[u][i] = Vector<typename Config::Gated, vector>::pack(gated);
      }
    });
    if constexpr (Config::stage == Stage::apply) {
      this->each_partial(arguments.partials, [&](int own, auto, float2 pair) {
        sums[own] += pair.x;
        if constexpr (centres) sums[rows + own] += pair.y;
      });
    }
    Base::sum_lanes(sums);
  }

  __device__ void apply(float share) {
    x.pin();
    gradient.pin();
    Base::each_vector([&](int u, int i) {
      float grad_x[vector];
#pragma unroll
      for (int e = 0; e < vector; ++e) {
        const int own = own_column(i, e), row = own_row(u, e);
        const float tilt = sums[row] * (Config::kind == Kind::unit ? statistics[2 * row] : share);
        float inner = gradient.data[u][i][e] * this->weight[own];
        if constexpr (centres) inner -= sums[rows + row] * share;
        grad_x[e] = (inner - normal(u, i, e) * tilt) * statistics[2 * row + 1];
        if (arguments.grad_total) grad_x[e] += flowing.data[u][i][e];
        drift[own] += grad_x[e];
      }
      this->store(arguments.grad_residual, u, i, grad_x);
#pragma unroll
      for (float& each : grad_x) each *= arguments.factor;
      this->store(arguments.grad_x, u, i, grad_x);
    });
  }

  __device__ void run() {
    const float share = 1.f / float(arguments.values);
#pragma unroll 1
    for (; this->has_turn(); this->next_turn()) {
      load_turn();
      accumulate();
      if constexpr (Config::stage == Stage::measure) {
        this->write_rows(arguments.partials, arguments.chunks, this->chunk,
                         [&](int own) { return float2{sums[own], sums[centres * rows + own]}; });
      } else {
        apply(share);
      }
    }
    admit_next_launch();
    if constexpr (Config::stage != Stage::measure) {
      this->write_columns(arguments.plains, plain);
      this->write_columns(arguments.projections, projected);
      this->write_columns(arguments.drifts, drift);
    }
  }
};

template <class Config, class Pass>
struct Direction {
  using Arguments = LayerNormArguments<Config>;
  __device__ static void run(const Arguments& arguments) { Pass{{arguments}}.run(); }
};

namespace kernels {

template <class Config>
using layer_norm_forward = Direction<Config, Forward<Config>>;
template <class Config>
using layer_norm_backward = Direction<Config, Backward<Config>>;

// A block has some `columns`. For each, `samplers` share out the samples, and `helpers` the parts.
template <class Config>
struct layer_norm_gradients {
  using Arguments = LayerNormArguments<Config>;
  using Index = typename Config::Index;
  static constexpr int columns = Config::columns, helpers = Config::helpers;

  template <class T>
  __device__ static void write(T* tensor, Index place, float value) {
    if (tensor) tensor[place] = narrow<T>(value);
  }

  __device__ static void run(const Arguments& arguments) {
    const Index column = Index(blockIdx.x) * columns + threadIdx.x % columns;
    const int helper = threadIdx.x / columns % helpers, sampler = threadIdx.x / columns / helpers;
    const float* sources[] = {arguments.plains, arguments.projections, arguments.drifts};
    float totals[3] = {};
    for (Index first = 0; first < arguments.samples; first += Config::samplers) {
      const Index sample = first + sampler, place = sample * arguments.values + column;
      const bool valid = column < arguments.values && sample < arguments.samples;
      float sums[3] = {};
#pragma unroll 8
      for (Index part = valid ? helper : arguments.parts; part < arguments.parts; part += helpers) {
#pragma unroll
        for (int i = 0; i < 3; ++i) {
          if (sources[i])
            sums[i] += sources[i][(sample * arguments.parts + part) * arguments.values + column];
        }
      }
      sum_among<Config::threads, helpers, columns>(sums);
      if (!valid) continue;
      const float scale = arguments.scale ? widen(arguments.scale[place]) : 1.f;
      totals[0] += sums[0] * scale;
      totals[1] += sums[1] * scale;
      totals[2] += sums[2];
      if (helper > 0) continue;
      float of_scale = arguments.weight ? sums[1] * widen(arguments.weight[column]) : sums[1];
      if (arguments.bias) of_scale += sums[0] * widen(arguments.bias[column]);
      write(arguments.grad_scale, place, of_scale);
      write(arguments.grad_shift, place, sums[0]);
    }
    sum_among<Config::threads, Config::samplers, columns * helpers>(totals);
    if (threadIdx.x < columns && column < arguments.values) {
      write(arguments.grad_bias, column, totals[0]);
      write(arguments.grad_weight, column, totals[1]);
      write(arguments.grad_input_bias, column, totals[2]);
    }
  }
};

}  // namespace kernels
