// BatchNorm and GroupNorm with a residual and an activation: the arithmetic. sweep.cuh tells who
// owns what.
//
// Memory is crossed twice forward and three times backward for what stays on chip, and three and
// five times for what does not. A residual adds one crossing in each direction.
#include "common/activation.cuh"
#include "norm/factors.cuh"
#include "norm/fused.cuh"
#include "norm/prologue.cuh"

// Where backward learns the activation's slope.
enum class Slope { input, mask, input_and_residual };

template <class Config>
struct NormArguments : FusedExtents<typename Config::Index>, Factors<Config> {
  using Index = typename Config::Index;
  using Element = typename Config::Element;

  Index groups;      // of all domains
  Index parameters;  // the length of weight and bias
  Index values;      // of one group
  float eps, momentum;
  const Element *x, *residual, *grad_y;
  Element *y, *grad_x, *grad_residual;
  const typename Config::Weight* weight;
  const typename Config::Bias* bias;
  typename Config::Weight* grad_weight;
  typename Config::Bias* grad_bias;
  const typename Config::Running *running_mean, *running_var;
  typename Config::Running *next_mean, *next_var;
  unsigned char* mask;  // one bit for each element, in memory order
  float2* statistics;   // [group]: the mean, and the reciprocal of the standard deviation
  float2* totals;       // [group]: backward's Sums; or forward's message to other ranks

  const float* population;  // in the place of `values`, if other ranks have added to the totals
  const float2* prologue_statistics;
  const float *prologue_weight, *prologue_bias;
  float2* prologue_partials;

  __device__ Index group_of(Index channel) const {
    return Config::unfolded ? channel % parameters : channel / size_of_group<Config>(*this);
  }
  __device__ Index parameter_of(Index channel) const {
    return Config::per_sample ? channel % parameters : group_of(channel);
  }
  __device__ float weight_of(Index channel) const { return weight_in(affine_of(channel)); }
  // As they were loaded: even widening them would wait for them.
  struct Affine {
    typename Config::Weight weight;
    typename Config::Bias bias;
    typename Factors<Config>::Values factors;
  };
  __device__ Affine affine_of(Index channel) const {
    return {weight ? weight[parameter_of(channel)] : narrow<typename Config::Weight>(1.f),
            bias ? bias[parameter_of(channel)] : narrow<typename Config::Bias>(0.f),
            this->factors_of(channel, parameter_of(channel))};
  }
  // The scale and the shift after the norm become part of its weight and its bias.
  __device__ float weight_in(Affine affine) const {
    return this->scale ? widen(affine.weight) * widen(affine.factors.scale) : widen(affine.weight);
  }
  __device__ float bias_in(Affine affine) const {
    float sum = widen(affine.bias);
    if (this->scale) sum *= widen(affine.factors.scale);
    return this->shift ? sum + widen(affine.factors.shift) : sum;
  }
  __device__ void write_gradients(Index parameter, Sums sums) const {
    if (grad_weight) grad_weight[parameter] = narrow<typename Config::Weight>(sums.projected);
    if (grad_bias) grad_bias[parameter] = narrow<typename Config::Bias>(sums.plain);
  }
};

template <class Config>
struct Forward {
  using Arguments = NormArguments<Config>;
  using Index = typename Config::Index;
  using Shape = Tile<Config>;
  using Data = Vector<typename Config::Element, Config::vector>;
  using Partial = Moments;
  static constexpr int channels = Shape::channels_per_thread;
  static constexpr int streams = 1;
  static constexpr bool fused = Config::stage == Stage::fused;
  // Neighbours in a vector that are always in one group share their moments.
  static constexpr int bundle = fused ? at_most(channels, Config::group & -Config::group) : 1;
  static constexpr bool reduces_by_table = Config::has_prologue || Config::biased,
                        reads_mask = false;
  // A kept value passes the prologue once, if putting it back loses no digits.
  static constexpr bool rewrites_last_stream =
      Config::has_prologue && sizeof(typename Config::Element) == 4;
  static constexpr bool partials_outlive_kernel = false;

  struct Item {
    Data data[streams], residual;
  };
  struct RunningPair {
    typename Config::Running mean, var;
  };
  struct alignas(16) Table {
    float weight[Shape::width], bias[Shape::width], mean[Shape::width], rstd[Shape::width];
    float input_bias[Config::biased ? Shape::width : 1];
    RunningPair running[fused && !Config::per_sample ? Shape::width : 1];
    typename Prologue<Config>::Table prologue;
  };

  const Arguments& arguments;
  Table* table;
  Index first_channel;
  Prologue<Config> prologue;
  Accumulator<channels / bundle> moments;
  float input_bias[channels], mean[channels], scale[channels], bias[channels];

  __device__ auto source(int) const { return arguments.x; }

  struct Facts {
    typename Arguments::Affine affine;
    RunningPair running;
  };

  __device__ RunningPair running_of(Index group) const {
    return {arguments.running_mean[group], arguments.running_var[group]};
  }

  // A fused block waits for `record`, which therefore must not wait for memory.
  __device__ Facts look_up(Index channel) const {
    const bool tracks = fused && arguments.running_mean;
    return {arguments.affine_of(channel),
            tracks ? running_of(arguments.group_of(channel)) : RunningPair{}};
  }

  __device__ void describe(int slot, Facts facts, bool leader) {
    const Index channel = first_channel + slot, group = arguments.group_of(channel);
    prologue.describe(table->prologue, slot, arguments, channel);
    const float added = widen(facts.affine.factors.input_bias);
    if constexpr (Config::biased) table->input_bias[slot] = added;
    if constexpr (Config::stage == Stage::reduce) return;
    if constexpr (Config::stage == Stage::apply) {
      float2 known;
      if constexpr (Config::frozen) {
        known = !arguments.running_mean
                    ? float2{0.f, 1.f}
                    : float2{widen(arguments.running_mean[group]),
                             rsqrtf(widen(arguments.running_var[group]) + arguments.eps)};
        if (arguments.input_bias) known.x -= added;
        if (leader && channel == group * size_of_group<Config>(arguments))
          arguments.statistics[group] = known;
      } else {
        known = arguments.statistics[group];
      }
      table->mean[slot] = known.x;
      table->rstd[slot] = known.y;
    }
    table->weight[slot] = arguments.weight_in(facts.affine);
    table->bias[slot] = arguments.bias_in(facts.affine);
    if (fused && arguments.running_mean) table->running[slot] = facts.running;
  }

  // Whether a vector that was `reduced` and kept needs more than its streams to be applied.
  static constexpr bool kept_needs_rest = true;

  template <bool applying, class Place>
  __device__ void load_rest(Item& item, Place place) const {
    if (applying && arguments.residual) {
      item.residual = place.template load<Config::streaming>(arguments.residual);
    }
  }

  template <bool applying, class Place>
  __device__ void prefetch_rest(Place place) const {
    if (applying && arguments.residual) place.prefetch(arguments.residual);
  }

  __device__ void begin_reduce() {
    if constexpr (reduces_by_table) __syncthreads();
    prologue.read(table->prologue);
    if constexpr (Config::biased) {
#pragma unroll
      for (int own = 0; own < channels; ++own)
        input_bias[own] = table->input_bias[Shape::slot(own)];
    }
    moments.clear();
  }

  // Any of a bundle's own values will do.
  template <class Place>
  __device__ void seed(const float (&values)[Config::vector], Place place) {
    if constexpr (Config::ragged) {
      if (moments.count != 0.f) return;
      const float lowest = -3.4028235e38f;
      float highest = lowest;
#pragma unroll
      for (int i = 0; i < Config::vector; ++i)
        highest = fmaxf(highest, place.has(i) ? values[i] : lowest);
      if (place.count()) moments.seed(0, highest);
    } else {
#pragma unroll
      for (int own = 0; own < channels; own += bundle) moments.seed(own / bundle, values[own]);
    }
  }

  template <int unroll, class Locate, class PutBack>
  __device__ void accumulate(const Item (&items)[unroll], int valid, Locate place,
                             PutBack put_back) {
    int values_added = 0;
#pragma unroll
    for (int i = 0; i < unroll; ++i) {
      if (i > 0 && i >= valid) continue;
      float values[Config::vector];
#pragma unroll
      for (int element = 0; element < Config::vector; ++element) {
        const int own = Shape::channel_of(element);
        values[element] = prologue.forward(items[i].data[0][element], own);
        if constexpr (Config::biased) values[element] += input_bias[own];
      }
      const auto here = place(i);
      if (i == 0) seed(values, here);
#pragma unroll
      for (int element = 0; element < Config::vector; ++element) {
        const int own = Shape::channel_of(element) / bundle;
        moments.add(own, here.has(element) ? values[element] : moments.mean[own]);
      }
      values_added += Config::planar ? here.count() : bundle;
      put_back(i, Data::pack(values));
    }
    moments.count += values_added;
    moments.settle();
  }

  __device__ Moments partial(int own) const { return moments.of(own); }
  __device__ Moments contribution(Index, Moments moments) const { return moments; }

  __device__ float rstd_of(Moments total) const {
    return rsqrtf(total.squares / float(arguments.values) + arguments.eps);
  }

  __device__ void enter(int slot, Moments total) {
    table->mean[slot] = total.mean;
    table->rstd[slot] = rstd_of(total);
  }

  __device__ void record(Index group, Moments total) const {
    if (arguments.totals) {
      arguments.totals[group] = total.pair();
      if (group == 0) arguments.totals[arguments.groups] = {float(arguments.values), 0.f};
      return;
    }
    arguments.statistics[group] = {total.mean, rstd_of(total)};
    if (!arguments.running_mean) return;
    const auto blend = [&](typename Config::Running old, float fresh) {
      return narrow<typename Config::Running>((1.f - arguments.momentum) * widen(old) +
                                              arguments.momentum * fresh);
    };
    const RunningPair old =
        fused ? table->running[group * Config::group - first_channel] : running_of(group);
    // A batch's own mean cancels a bias, so only the running one needs it.
    if (arguments.input_bias) total.mean += widen(arguments.input_bias[group]);
    arguments.next_mean[group] = blend(old.mean, total.mean);
    arguments.next_var[group] = blend(old.var, total.squares / (float(arguments.values) - 1.f));
  }

  __device__ void end_apply(int, Index) {}

  __device__ void begin_apply() {
    prologue.read(table->prologue);
#pragma unroll
    for (int own = 0; own < channels; ++own) {
      const int slot = Shape::slot(own);
      mean[own] = table->mean[slot];
      if constexpr (Config::biased) mean[own] -= table->input_bias[slot];
      scale[own] = table->weight[slot] * table->rstd[slot];
      bias[own] = table->bias[slot];
    }
  }

  template <bool reduced, class Place>
  __device__ void apply(const Item& item, Place place, bool valid) const {
    unsigned bits = 0;
    if (valid) {
      float y[Config::vector];
#pragma unroll
      for (int element = 0; element < Config::vector; ++element) {
        const int own = Shape::channel_of(element);
        float value = item.data[0][element];
        if constexpr (!(reduced && rewrites_last_stream)) value = prologue.forward(value, own);
        // Folding the mean into the bias would lose digits when it is large.
        value = (value - mean[own]) * scale[own] + bias[own];
        if (arguments.residual) value += item.residual[element];
        if (is_open<Config::activation>(value)) bits |= 1u << element;
        y[element] = value;
      }
      activate_all<Config::activation, typename Config::Element>(y);
      place.template store<Config::streaming>(Data::pack(y), arguments.y);
    }
    if constexpr (Config::writes_mask) place.write_bits(bits, arguments.mask, valid);
  }
};

template <class Config>
struct Backward {
  using Arguments = NormArguments<Config>;
  using Index = typename Config::Index;
  using Shape = Tile<Config>;
  using Data = Vector<typename Config::Element, Config::vector>;
  using Partial = Sums;
  static constexpr int channels = Shape::channels_per_thread;
  static constexpr int streams = 2, bundle = 1;
  static constexpr bool reduces_by_table = true, reads_mask = Config::slope == Slope::mask;
  // A kept gradient goes through the activation once, and is put back rounded as PyTorch's is.
  static constexpr bool rewrites_last_stream = Config::activation != Activation::none;
  static constexpr bool partials_outlive_kernel = Config::per_sample;

  struct Item {
    Data data[streams], residual;
    unsigned bits;
  };
  struct alignas(16) Table {
    float weight[Shape::width], bias[Shape::width], mean[Shape::width], rstd[Shape::width];
    float plain[Shape::width], projected[Shape::width];
    typename Prologue<Config>::Table prologue;
  };

  const Arguments& arguments;
  Table* table;
  Index first_channel;
  Prologue<Config> prologue;
  float mean[channels], scale[channels], bias[channels];
  // While reducing, the thread's Sums. While applying, what they take away from the gradient.
  float plain[channels], projected[channels];
  float drift[channels];  // the sum of the input's gradient, which is that of its bias

  __device__ auto source(int stream) const { return stream ? arguments.grad_y : arguments.x; }

  struct Facts {
    typename Arguments::Affine affine;
    float2 known;
  };

  __device__ Facts look_up(Index channel) const {
    const Index group = arguments.group_of(channel);
    return {arguments.affine_of(channel), arguments.statistics[group]};
  }

  __device__ void describe(int slot, Facts facts, bool) {
    const Index channel = first_channel + slot, group = arguments.group_of(channel);
    prologue.describe(table->prologue, slot, arguments, channel);
    if constexpr (Config::stage == Stage::apply)
      enter(slot, Sums::from(0, arguments.totals[group]));
    table->weight[slot] = arguments.weight_in(facts.affine);
    table->bias[slot] = arguments.bias_in(facts.affine);
    table->mean[slot] = facts.known.x;
    if constexpr (Config::biased) table->mean[slot] -= widen(facts.affine.factors.input_bias);
    table->rstd[slot] = facts.known.y;
  }

  static constexpr bool kept_needs_rest = false;

  template <bool applying, class Place>
  __device__ void load_rest(Item& item, Place place) const {
    // The fused form fetches the mask along with the streams.
    if constexpr (reads_mask && Config::stage != Stage::fused) {
      item.bits = arguments.mask[place.byte()];
    } else if constexpr (Config::slope == Slope::input_and_residual) {
      item.residual = place.template load<applying>(arguments.residual);
    }
  }

  template <bool applying, class Place>
  __device__ void prefetch_rest(Place place) const {
    if constexpr (Config::slope == Slope::input_and_residual) place.prefetch(arguments.residual);
  }

  __device__ void read_table() {
    prologue.read(table->prologue);
#pragma unroll
    for (int own = 0; own < channels; ++own) {
      const int slot = Shape::slot(own);
      mean[own] = table->mean[slot];
      scale[own] = table->weight[slot] * table->rstd[slot];
      bias[own] = table->bias[slot];
    }
  }

  __device__ float centred(const Item& item, int element) const {
    const int own = Shape::channel_of(element);
    return prologue.forward(item.data[0][element], own) - mean[own];
  }

  // The gradient before the activation.
  template <class Place>
  __device__ float gradient(const Item& item, Place place, int element) const {
    const float incoming = item.data[1][element];
    if constexpr (Config::slope == Slope::mask) {
      const unsigned bits = item.bits >> place.first_bit();
      return gate<Config::activation>(bits & 1u << element, incoming);
    } else {
      const int own = Shape::channel_of(element);
      float value = centred(item, element) * scale[own] + bias[own];
      if constexpr (Config::slope == Slope::input_and_residual) value += item.residual[element];
      return backpropagate<Config::activation>(value, incoming);
    }
  }

  template <class Place>
  __device__ void write(const float (&grad_x)[Config::vector], Data gated, Place place) const {
    place.template store<Config::streaming>(Data::pack(grad_x), arguments.grad_x);
    if (arguments.grad_residual) {
      place.template store<Config::streaming>(gated, arguments.grad_residual);
    }
  }

  __device__ void begin_reduce() {
    __syncthreads();
    read_table();
#pragma unroll
    for (int own = 0; own < channels; ++own) plain[own] = projected[own] = 0.f;
  }

  template <int unroll, class Locate, class PutBack>
  __device__ void accumulate(const Item (&items)[unroll], int valid, Locate place,
                             PutBack put_back) {
#pragma unroll
    for (int i = 0; i < unroll; ++i) {
      if (i >= valid) continue;
      const auto here = place(i);
      float gated[Config::vector], scaled[Config::vector];
#pragma unroll
      for (int element = 0; element < Config::vector; ++element) {
        const int own = Shape::channel_of(element);
        gated[element] = gradient(items[i], here, element);
        scaled[element] = gated[element] * scale[own];
        const float distance = centred(items[i], element);
        if (here.has(element)) {
          plain[own] += gated[element];
          projected[own] += gated[element] * distance;
        }
      }
      put_back(i, Data::pack(gated));
      // With fixed statistics, the input's gradient waits for no sum.
      if constexpr (Config::frozen) write(scaled, Data::pack(gated), here);
    }
  }

  __device__ Sums partial(int own) const {
    return {plain[own], projected[own] * table->rstd[Shape::slot(own)]};
  }

  // GroupNorm's weight varies within a group, so it enters before the sum; BatchNorm's after.
  __device__ Sums contribution(Index slot, Sums sums) const {
    if constexpr (!Config::per_sample) return sums;
    const float weight = Config::stage == Stage::fused ? table->weight[slot]
                                                       : arguments.weight_of(first_channel + slot);
    return {sums.plain * weight, sums.projected * weight};
  }

  __device__ void enter(int slot, Sums total) {
    table->plain[slot] = total.plain;
    table->projected[slot] = total.projected;
  }

  __device__ void record(Index group, Sums total) const {
    if (arguments.totals) arguments.totals[group] = total.pair();
    if constexpr (!Config::per_sample) arguments.write_gradients(group, total);
  }

  __device__ void begin_apply() {
    read_table();
    const float share =
        1.f / (arguments.population ? *arguments.population : float(arguments.values));
#pragma unroll
    for (int own = 0; own < channels; ++own) {
      const int slot = Shape::slot(own);
      const float factor = (Config::per_sample ? table->rstd[slot] : scale[own]) * share;
      plain[own] = table->plain[slot] * factor;
      projected[own] = table->projected[slot] * factor * table->rstd[slot];
      drift[own] = 0.f;
    }
  }

  template <bool reduced, class Place>
  __device__ void apply(const Item& item, Place place, bool valid) {
    if (!valid) return;
    float gated[Config::vector], grad_x[Config::vector];
#pragma unroll
    for (int element = 0; element < Config::vector; ++element) {
      const int own = Shape::channel_of(element);
      gated[element] = reduced ? item.data[1][element] : gradient(item, place, element);
      const float own_gradient =
          gated[element] * scale[own] - plain[own] - centred(item, element) * projected[own];
      if (Config::biased && place.has(element)) drift[own] += own_gradient;
      grad_x[element] =
          prologue.backward(item.data[0][element], own_gradient, own, place.has(element));
    }
    write(grad_x, reduced ? item.data[1] : Data::pack(gated), place);
  }

  __device__ void end_apply(int width, Index member) {
    if constexpr (Config::biased) {
      merge_block<Config>(
          width, [&](int own) { return Sums{drift[own], 0.f}; },
          [&](int slot, Sums sums) {
            arguments.bias_partials[(first_channel + slot) * arguments.team + member] = sums.pair();
          });
    }
    if constexpr (Config::has_prologue) {
      merge_block<Config>(
          width, [&](int own) { return prologue.sums[own]; },
          [&](int slot, Sums sums) {
            arguments.prologue_partials[(first_channel + slot) * arguments.team + member] = {
                sums.plain, sums.projected * table->prologue.rstd[slot]};
          });
    }
  }
};

// Finishing reads no tile. This stands in for one, with as many values in each position.
template <class Config>
struct Untiled : Config {
  static constexpr Stage stage = Stage::finish;
  static constexpr Activation activation = Activation::none;
  static constexpr Slope slope = Slope::input;
  static constexpr bool planar = true, cyclic = false, unfolded = false, has_prologue = false,
                        biased = false;
  static constexpr int vector = Config::values_per_position, columns = 1, lanes = 1;
};

template <class Config, class Pass>
struct Sweep {
  using Arguments = typename Pass::Arguments;

  __device__ static void run(const Arguments& arguments) {
    if constexpr (Config::stage == Stage::fused) {
      Fused<Config, Pass>::run(arguments);
    } else {
      Half<Config, Pass>::run(arguments);
    }
  }
};

namespace kernels {

template <class Config>
using norm_forward = Sweep<Config, Forward<Config>>;
template <class Config>
using norm_backward = Sweep<Config, Backward<Config>>;
template <class Config>
using norm_finish_forward = Finish<Untiled<Config>, Forward<Untiled<Config>>>;
template <class Config>
using norm_finish_backward = Finish<Untiled<Config>, Backward<Untiled<Config>>>;

// GroupNorm's parameter gradients: the partials that backward left, summed over the samples.
template <class Config>
struct norm_parameter_gradients {
  using Arguments = NormArguments<Config>;
  using Index = typename Config::Index;

  __device__ static void run(const Arguments& arguments) {
    constexpr int per_block = Config::threads / Config::helpers;
    const Index first = Index(blockIdx.x) * per_block;
    const Index samples =
        arguments.groups * size_of_group<Config>(arguments) / arguments.parameters;
    merge_items<Config::threads, Config::helpers, 8>(
        min(Index(per_block), arguments.parameters - first), samples * arguments.team,
        [&](int item, Index i) {
          const Index channel = i / arguments.team * arguments.parameters + first + item;
          return Sums::from(0, arguments.partials[channel * arguments.team + i % arguments.team]);
        },
        [&](int item, Sums total, int helper) {
          if (helper == 0) arguments.write_gradients(first + item, total);
        });
  }
};

// The mask, read off the output, for rows that do not fill whole bytes. A thread makes one byte.
template <class Config>
struct norm_mask {
  using Index = typename Config::Index;
  struct Arguments {
    const typename Config::Element* y;
    unsigned char* mask;
    Index elements;
  };

  __device__ static void run(const Arguments& arguments) {
    const Index byte = Index(blockIdx.x) * Config::threads + threadIdx.x;
    unsigned bits = 0;
#pragma unroll
    for (int bit = 0; bit < 8; ++bit) {
      if (byte * 8 + bit < arguments.elements) {
        bits |= unsigned(is_open<Config::activation>(widen(arguments.y[byte * 8 + bit]))) << bit;
      }
    }
    if (byte * 8 < arguments.elements) arguments.mask[byte] = bits;
  }
};

}  // namespace kernels
