// activation((x * scale * factor + shift + offset + residual * residual_scale) * gain). sweep.cuh
// tells who owns what.
//
// A thread stays with its channels, so it folds the factor and the offset into their scale and
// their shift. Every tensor crosses memory once. Backward sums for the scale and the shift as it
// writes the other gradients, and a second launch adds up what the blocks have left.
#include "common/activation.cuh"
#include "common/sweep.cuh"

// Where backward learns the activation's slope.
enum class Slope { input, mask, output };

template <class Config>
struct FactorGradients {
  typename Config::Scale* grad_scale;
  typename Config::Shift* grad_shift;

  __device__ void write_gradients(typename Config::Index place, Sums sums) const {
    if (grad_scale) grad_scale[place] = narrow<typename Config::Scale>(sums.projected);
    if (grad_shift) grad_shift[place] = narrow<typename Config::Shift>(sums.plain);
  }
};

template <class Config>
struct ScaleShiftArguments : Extents<typename Config::Index>, FactorGradients<Config> {
  using Index = typename Config::Index;

  Index parameters;                                                // the channels of one sample
  Index scale_sample, scale_channel, shift_sample, shift_channel;  // strides
  float factor = 1.f, offset = 0.f, gain = 1.f;
  const typename Config::Input* x;
  const typename Config::Scale *scale, *residual_scale;
  const typename Config::Shift* shift;
  const typename Config::Residual* residual;
  const typename Config::Element* grad_y;
  typename Config::Element* y;
  typename Config::Input* grad_x;
  typename Config::Residual* grad_residual;
  unsigned char* mask;  // one bit for each element, in memory order
};

// What both directions share: the factors of a thread's channels, and the activation's input.
template <class Config>
struct Affine {
  using Arguments = ScaleShiftArguments<Config>;
  using Index = typename Config::Index;
  using Shape = Tile<Config>;
  template <class T>
  using Of = Vector<T, Config::vector>;
  static constexpr int channels = Shape::channels_per_thread, streams = 1;

  struct Facts {
    float scale, shift, residual_scale;
  };
  struct alignas(16) Table {
    float scale[Shape::width], shift[Shape::width], residual_scale[Shape::width];
  };

  const Arguments& arguments;
  Table* table;
  Index first_channel;
  float scale[channels], shift[channels], residual_scale[channels];

  __device__ Facts look_up(Index channel) const {
    const Index plane = channel / size_of_group<Config>(arguments);
    const Index sample = Config::per_sample ? plane / arguments.parameters : 0;
    const Index own = plane - sample * arguments.parameters;
    const Index of_scale = sample * arguments.scale_sample + own * arguments.scale_channel;
    Facts facts{1.f, 0.f, 1.f};
    if (arguments.scale) facts.scale = widen(arguments.scale[of_scale]);
    if (arguments.residual_scale) facts.residual_scale = widen(arguments.residual_scale[of_scale]);
    if (arguments.shift) {
      facts.shift =
          widen(arguments.shift[sample * arguments.shift_sample + own * arguments.shift_channel]);
    }
    return facts;
  }

  __device__ void describe(int slot, Facts facts, bool) {
    table->scale[slot] = facts.scale * arguments.factor;
    table->shift[slot] = facts.shift + arguments.offset;
    if (arguments.residual_scale) table->residual_scale[slot] = facts.residual_scale;
  }

  __device__ void begin_apply() {
#pragma unroll
    for (int own = 0; own < channels; ++own) {
      scale[own] = arguments.scale ? table->scale[Shape::slot(own)] : arguments.factor;
      shift[own] = arguments.shift ? table->shift[Shape::slot(own)] : arguments.offset;
      residual_scale[own] =
          arguments.residual_scale ? table->residual_scale[Shape::slot(own)] : 1.f;
    }
  }

  __device__ void end_apply(int, Index) {}

  __device__ float before_activation(Of<typename Config::Input> x,
                                     Of<typename Config::Residual> residual, int element) const {
    const int own = Shape::channel_of(element);
    float value = x[element] * scale[own] + shift[own];
    if (arguments.residual) value += residual[element] * residual_scale[own];
    return value * arguments.gain;
  }
};

template <class Config>
struct Forward : Affine<Config> {
  using Affine<Config>::arguments;
  using Data = Vector<typename Config::Input, Config::vector>;

  struct Item {
    Data data[1];
    Vector<typename Config::Residual, Config::vector> residual;
  };

  __device__ auto source(int) const { return arguments.x; }

  template <bool, class Place>
  __device__ void load_rest(Item& item, Place place) const {
    if (arguments.residual) item.residual = place.template load<false>(arguments.residual);
  }

  template <bool, class Place>
  __device__ void apply(const Item& item, Place place, bool valid) const {
    using Element = typename Config::Element;
    unsigned bits = 0;
    if (valid) {
      float y[Config::vector];
#pragma unroll
      for (int element = 0; element < Config::vector; ++element) {
        y[element] = this->before_activation(item.data[0], item.residual, element);
        if (is_open<Config::activation>(y[element])) bits |= 1u << element;
      }
      activate_all<Config::activation, Element>(y);
      place.template store<false>(Vector<Element, Config::vector>::pack(y), arguments.y);
    }
    if constexpr (Config::writes_mask) place.write_bits(bits, arguments.mask, valid);
  }
};

template <class Config>
struct Backward : Affine<Config> {
  using Base = Affine<Config>;
  using Base::arguments, Base::channels;
  using Data = Vector<typename Config::Element, Config::vector>;
  using OfInput = Vector<typename Config::Input, Config::vector>;
  using OfResidual = Vector<typename Config::Residual, Config::vector>;

  struct Item {
    Data data[1];
    OfInput x;
    OfResidual residual;
    unsigned bits;
  };

  Sums sums[channels];

  __device__ auto source(int) const { return arguments.grad_y; }

  template <bool, class Place>
  __device__ void load_rest(Item& item, Place place) const {
    if (arguments.x) item.x = place.template load<false>(arguments.x);
    if (arguments.residual) item.residual = place.template load<false>(arguments.residual);
    if (arguments.mask) item.bits = arguments.mask[place.byte()];
  }

  // The gradient before the activation.
  template <class Place>
  __device__ float gradient(const Item& item, Place place, int element) const {
    const float incoming = item.data[0][element];
    if constexpr (Config::slope == Slope::mask) {
      return gate<Config::activation>(item.bits >> place.first_bit() & 1u << element, incoming);
    } else if constexpr (Config::slope == Slope::output) {
      return backpropagate<Config::activation>(item.x[element], incoming);
    } else if constexpr (Config::recomputes) {
      const float value = this->before_activation(item.x, item.residual, element);
      return backpropagate<Config::activation>(value, incoming);
    } else {
      return incoming;
    }
  }

  template <bool, class Place>
  __device__ void apply(const Item& item, Place place, bool valid) {
    if (!valid) return;
    float grad_x[Config::vector], grad_residual[Config::vector];
#pragma unroll
    for (int element = 0; element < Config::vector; ++element) {
      const int own = Base::Shape::channel_of(element);
      const float gated = gradient(item, place, element) * arguments.gain;
      grad_x[element] = gated * this->scale[own];
      grad_residual[element] = gated * this->residual_scale[own];
      if (Config::stage == Stage::reduce && place.has(element)) {
        sums[own].plain += gated;
        if (arguments.grad_scale) sums[own].projected += gated * item.x[element];
      }
    }
    if (arguments.grad_x) place.template store<false>(OfInput::pack(grad_x), arguments.grad_x);
    if (arguments.grad_residual) {
      place.template store<false>(OfResidual::pack(grad_residual), arguments.grad_residual);
    }
  }

  __device__ void begin_reduce() {
    __syncthreads();
    this->begin_apply();
#pragma unroll
    for (int own = 0; own < channels; ++own) sums[own] = {};
  }

  template <int unroll, class Locate, class PutBack>
  __device__ void accumulate(const Item (&items)[unroll], int valid, Locate place, PutBack) {
#pragma unroll
    for (int i = 0; i < unroll; ++i) apply<false>(items[i], place(i), i < valid);
  }

  __device__ Sums partial(int own) const {
    return {sums[own].plain, sums[own].projected * arguments.factor};
  }

  __device__ void record(typename Config::Index channel, Sums total) const {
    arguments.write_gradients(channel, total);
  }
};

namespace kernels {

template <class Config>
using scale_shift_forward = Half<Config, Forward<Config>>;
template <class Config>
using scale_shift_backward = Half<Config, Backward<Config>>;

// Each of `items` gradients is the sum of `count` partials, which lie in runs.
template <class Config>
struct scale_shift_sums {
  using Index = typename Config::Index;
  struct Arguments : FactorGradients<Config> {
    const float2* partials;
    Index items, run, count;
  };

  __device__ static void run(const Arguments& arguments) {
    constexpr int per_block = Config::threads / Config::helpers;
    const Index first = Index(blockIdx.x) * per_block, run = arguments.run;
    merge_items<Config::threads, Config::helpers, 8>(
        min(Index(per_block), arguments.items - first), arguments.count,
        [&](int item, Index i) {
          const Index row = i / run * arguments.items + first + item;
          return Sums::from(0, arguments.partials[row * run + i % run]);
        },
        [&](int item, Sums total, int helper) {
          if (helper == 0) arguments.write_gradients(first + item, total);
        });
  }
};

}  // namespace kernels
