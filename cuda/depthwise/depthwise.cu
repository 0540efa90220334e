// Depthwise convolution along one axis, with a bias on either side and an activation.
//
// A thread stays with one column (a channel if the layout is planar, a vector of channels if not),
// whose weights it keeps in registers, and takes one strip at a time: `strip` neighbouring
// positions of one sequence. The window round a strip overlaps its neighbours', and they share it
// in L1. So memory is crossed twice forward, and three times backward.
//
// Planar: a sequence is a sample's row. Strips start on 16-byte boundaries, whatever its length.
// Otherwise: a sequence is every `step`th position of a sample, which takes the dilation away.
#include "common/activation.cuh"
#include "common/reduce.cuh"

template <class Config>
struct DepthwiseArguments {
  using Index = typename Config::Index;
  using Element = typename Config::Element;

  Index batch, channels, length, output_length;
  Index width, dilation, left;  // for kernels that do not have them as constants
  Index step, residues;         // the sequences of one sample, and their distance
  Index skew;                   // the part of the left padding that is no whole step
  Index strips;                 // of one sequence
  Index part, team;
  const Element *x, *grad_y;
  Element *y, *grad_x;
  const typename Config::Weight* weight;
  const typename Config::Bias* bias;
  const typename Config::InputBias* input_bias;
  typename Config::Weight* grad_weight;
  typename Config::Bias* grad_bias;
  typename Config::InputBias* grad_input_bias;
  float *partials, *gated;

  __device__ float bias_of(Index channel) const { return bias ? widen(bias[channel]) : 0.f; }
  __device__ float input_bias_of(Index channel) const {
    return input_bias ? widen(input_bias[channel]) : 0.f;
  }
};

constexpr int round_down(int n, int multiple) {
  return (n >= 0 ? n : n - multiple + 1) / multiple * multiple;
}

// One strip's place in one tensor. Values are indexed [position][own channel].
template <class Config, int vector>
struct Strip {
  using Index = typename Config::Index;
  using Offset = decltype(as_signed(Index()));
  using Element = typename Config::Element;
  using Data = Vector<Element, vector>;
  static constexpr int owned = Config::planar ? 1 : vector, together = vector / owned;

  Offset origin;  // in elements
  int position, length, step;
  Offset pitch;
  Offset elements;  // of a planar tensor

  // Unless rows are ragged, one answer holds for a whole vector.
  __device__ bool has(int i) const {
    return unsigned(position + (Config::ragged ? i : round_down(i, together)) * step) < length;
  }
  __device__ bool touches(int i) const {
    return Config::ragged ? position + i + together > 0 && position + i < length : has(i);
  }
  __device__ Offset address(int i) const { return origin + i * pitch; }

  // With ragged rows, the tensor may end inside its last vector.
  __device__ Data load(const Element* tensor, int i) const {
    if (!Config::ragged || address(i) + vector <= elements) {
      return Data::template load<false>(tensor + address(i), 0);
    }
    float values[vector];
#pragma unroll
    for (int e = 0; e < vector; ++e) values[e] = widen(tensor[min(address(i) + e, elements - 1)]);
    return Data::pack(values);
  }

  // Positions `first` and on, plus `shift`; zero outside the sequence.
  template <int first, int count, bool shifted>
  __device__ void read(const Element* tensor, const float (&shift)[owned],
                       float (&values)[count][owned]) const {
    constexpr int start = round_down(first, together);
    constexpr int loads = (first + count - start + together - 1) / together;
    Data loaded[loads];
#pragma unroll
    for (int j = 0; j < loads; ++j) {
      const int i = start + j * together;
      loaded[j] = {};
      if (touches(i)) loaded[j] = load(tensor, i);
    }
#pragma unroll
    for (int i = first; i < first + count; ++i) {
      const int j = (i - start) / together;
      const bool inside = has(i);
#pragma unroll
      for (int own = 0; own < owned; ++own) {
        float value = loaded[j][(i - start) % together + own];
        if (shifted) value += inside ? shift[own] : 0.f;
        values[i - first][own] = Config::ragged && !inside ? 0.f : value;
      }
    }
  }

  __device__ void write(Element* tensor, const float (&values)[Config::strip][owned]) const {
#pragma unroll
    for (int i = 0; i < Config::strip; i += together) {
      float flat[vector];
#pragma unroll
      for (int e = 0; e < vector; ++e) flat[e] = values[i + e / owned][e % owned];
      if (has(i) && has(i + together - 1)) {
        Data::pack(flat).template store<false>(tensor + address(i), 0);
      } else if constexpr (Config::ragged) {
#pragma unroll
        for (int e = 0; e < vector; ++e) {
          if (has(i + e)) tensor[address(i + e)] = narrow<Element>(flat[e]);
        }
      }
    }
  }
};

// What both directions share: a thread's parameters, and its way through the tensors.
template <class Config>
struct Column {
  using Index = typename Config::Index;
  using Offset = decltype(as_signed(Index()));
  static constexpr int owned = Config::planar ? 1 : Config::vector;
  static constexpr int strip = Config::strip, taps = Config::taps;
  static constexpr int reach = (taps - 1) * Config::spacing, span = strip + reach;

  const DepthwiseArguments<Config>& arguments;
  Index channel;
  float weight[taps][owned], bias[owned], input_bias[owned];

  __device__ Column(const DepthwiseArguments<Config>& arguments, Index channel)
      : arguments(arguments), channel(channel) {
#pragma unroll
    for (int own = 0; own < owned; ++own) {
      const auto* own_weights = arguments.weight + (channel + own) * taps;
#pragma unroll
      for (int tap = 0; tap < taps; ++tap) weight[tap][own] = widen(own_weights[tap]);
      bias[own] = arguments.bias_of(channel + own);
      input_bias[own] = arguments.input_bias_of(channel + own);
    }
  }

  // Strips start where x's vectors do; the output's may then be narrower.
  template <bool of_input>
  __device__ auto locate(Index sequence, Index number) const {
    const int length = of_input ? arguments.length : arguments.output_length;
    using Found = Strip<Config, of_input ? Config::vector : Config::output_vector>;
    if constexpr (Config::planar) {
      const Index row = sequence * arguments.channels + channel;
      const int position =
          number * strip - (Config::ragged ? row * arguments.length % Config::vector : 0);
      const Offset elements = arguments.batch * arguments.channels * length;
      return Found{Offset(row * length) + position, position, length, 1, 1, elements};
    } else {
      const Index step = Config::dilated ? arguments.step : 1;
      const Index residues = Config::dilated ? arguments.residues : 1;
      const int position = sequence % residues + number * strip * step -
                           (of_input && Config::dilated ? arguments.skew : 0);
      const Offset row = Offset(sequence / residues * length) + position;
      return Found{row * Offset(arguments.channels) + Offset(channel), position, length, int(step),
                   Offset(step * arguments.channels)};
    }
  }

  __device__ void read_window(Index sequence, Index number, float (&window)[span][owned]) const {
    locate<true>(sequence, number)
        .template read<-Config::lead, span, Config::shifts>(arguments.x, input_bias, window);
  }

  // Adds to `sums`.
  template <bool flipped>
  __device__ void convolve(const float (&window)[span][owned], float (&sums)[strip][owned]) const {
#pragma unroll
    for (int tap = 0; tap < taps; ++tap) {
#pragma unroll
      for (int i = 0; i < strip * owned; ++i) {
        sums[i / owned][i % owned] += weight[flipped ? taps - 1 - tap : tap][i % owned] *
                                      window[i / owned + tap * Config::spacing][i % owned];
      }
    }
  }

  __device__ void before_activation(const float (&window)[span][owned],
                                    float (&sums)[strip][owned]) const {
#pragma unroll
    for (int i = 0; i < strip * owned; ++i) sums[i / owned][i % owned] = bias[i % owned];
    convolve<false>(window, sums);
  }
};

namespace kernels {

// Threads follow the order of memory. Each takes the same strip of `part` samples.
template <class Config>
struct depthwise_forward {
  using Arguments = DepthwiseArguments<Config>;
  using Index = typename Config::Index;
  using Own = Column<Config>;

  __device__ static void run(const Arguments& arguments) {
    const Index thread = Index(blockIdx.x) * Config::threads + threadIdx.x;
    const Index columns = arguments.channels / Own::owned;
    const Index inner = Config::planar ? arguments.strips : columns;
    const Index outer = Config::planar ? columns : arguments.strips;
    const Index first = thread / inner / outer * arguments.part;
    const Index end = min(first + arguments.part, arguments.batch * arguments.residues);
    const Index fast = thread % inner, slow = thread / inner % outer;
    const Index number = Config::planar ? fast : slow;
    const Own own(arguments, (Config::planar ? slow : fast) * Own::owned);
#pragma unroll 1
    for (Index sequence = first; sequence < end; ++sequence) {
      float window[Own::span][Own::owned], y[Own::strip][Own::owned], flat[Own::strip * Own::owned];
      own.read_window(sequence, number, window);
      own.before_activation(window, y);
#pragma unroll
      for (int i = 0; i < Own::strip * Own::owned; ++i) flat[i] = y[i / Own::owned][i % Own::owned];
      activate_all<Config::activation, typename Config::Element>(flat);
#pragma unroll
      for (int i = 0; i < Own::strip * Own::owned; ++i) y[i / Own::owned][i % Own::owned] = flat[i];
      own.template locate<false>(sequence, number).write(arguments.y, y);
    }
  }
};

// A block has a few columns, and one part of their strips, counted through all sequences. It walks
// along them `lanes` at a time. Each thread puts its strip's gradient through the activation, adds
// it to its sums, and leaves it in a ring in shared memory. The input's gradient needs the
// neighbours' too, so it follows `ahead` strips later.
template <class Config>
class depthwise_backward : Column<Config> {
  using Base = Column<Config>;
  using Base::arguments, Base::owned, Base::reach, Base::span, Base::strip, Base::taps;
  using typename Base::Index;
  using typename Base::Offset;
  static constexpr int behind = Config::behind, ahead = Config::ahead;
  static constexpr int quads = strip * owned / 4;
  // So long that a fast thread, which is one turn ahead, overwrites nothing that a slow one reads.
  static constexpr int ring = 2 * Config::lanes + behind + ahead;

  float sums[taps + 2][owned] = {};

  __device__ static int column() { return threadIdx.x % Config::columns; }
  __device__ static int lane() { return threadIdx.x / Config::columns; }
  __device__ static float4& quad(int slot, int which) {
    extern __shared__ float4 shared[];
    return shared[(which * ring + slot) * Config::columns + column()];
  }

  __device__ void pass_activation(Index counted, int slot, bool counts) {
    const Index sequence = counted / arguments.strips, number = counted % arguments.strips;
    const auto place = this->template locate<false>(sequence, number);
    float window[span][owned], gradient[strip][owned];
    place.template read<0, strip, false>(arguments.grad_y, this->bias, gradient);
    this->read_window(sequence, number, window);
    if constexpr (Config::activation != Activation::none) {
      float z[strip][owned];
      this->before_activation(window, z);
#pragma unroll
      for (int i = 0; i < strip * owned; ++i) {
        float& own = gradient[i / owned][i % owned];
        own = place.has(i / owned) ? backpropagate<Config::activation>(z[i / owned][i % owned], own)
                                   : 0.f;
      }
    }
    const auto at = [&](int i) { return gradient[i / owned][i % owned]; };
#pragma unroll
    for (int q = 0; q < quads; ++q)
      quad(slot, q) = {at(4 * q), at(4 * q + 1), at(4 * q + 2), at(4 * q + 3)};
    if (!counts) return;
#pragma unroll
    for (int tap = 0; tap <= taps; ++tap) {
#pragma unroll
      for (int i = 0; i < strip * owned; ++i) {
        sums[tap][i % owned] +=
            at(i) * (tap < taps ? window[i / owned + tap * Config::spacing][i % owned] : 1.f);
      }
    }
  }

  __device__ void write_input_gradient(Index counted, int slot) {
    const Index sequence = counted / arguments.strips, number = counted % arguments.strips;
    float near[(behind + 1 + ahead) * strip * owned], window[span][owned],
        grad_x[strip][owned] = {};
#pragma unroll
    for (int other = -behind; other <= ahead; ++other) {
      const int moved = slot + other, wrapped = other < 0 && moved < 0       ? moved + ring
                                                : other > 0 && moved >= ring ? moved - ring
                                                                             : moved;
#pragma unroll
      for (int q = 0; q < quads; ++q) {
        const float4 four =
            other == 0 || number + other < arguments.strips ? quad(wrapped, q) : float4{};
        float* target = near + ((other + behind) * quads + q) * 4;
        target[0] = four.x, target[1] = four.y, target[2] = four.z, target[3] = four.w;
      }
    }
#pragma unroll
    for (int i = 0; i < span * owned; ++i) {
      window[i / owned][i % owned] = near[(behind * strip + Config::lead - reach) * owned + i];
    }
    this->template convolve<true>(window, grad_x);
    const auto place = this->template locate<true>(sequence, number);
    place.write(arguments.grad_x, grad_x);
    if constexpr (Config::shifts) {
#pragma unroll
      for (int i = 0; i < strip * owned; ++i) {
        if (place.has(i / owned)) sums[taps + 1][i % owned] += grad_x[i / owned][i % owned];
      }
    }
  }

  // The ring's memory serves to add up the lanes, a few sums at a time.
  __device__ void write_partials(Index member, Index first_channel) {
    extern __shared__ float4 shared[];
    float* table = reinterpret_cast<float*>(shared);
    constexpr int rows = Config::columns < 32 ? Config::threads / 32 : Config::lanes;
    constexpr int across = Config::columns * owned;
    constexpr int at_once = at_most(taps + 2, ring * strip / rows);
    const int row = Config::columns < 32 ? threadIdx.x / 32 : lane();
#pragma unroll
    for (int first = 0; first < taps + 2; first += at_once) {
      const int count = at_most(at_once, taps + 2 - first);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < at_once * owned; ++i) {
        if (i >= count * owned) continue;
        float sum = sums[first + i / owned][i % owned];
#pragma unroll
        for (int distance = 16; distance >= Config::columns; distance /= 2) {
          sum += __shfl_down_sync(whole_warp, sum, distance);
        }
        if (threadIdx.x % 32 < Config::columns) {
          table[(row * at_once + i / owned) * across + column() * owned + i % owned] = sum;
        }
      }
      __syncthreads();
#pragma unroll 1
      for (int i = threadIdx.x; i < count * across; i += Config::threads) {
        float sum = 0.f;
#pragma unroll
        for (int r = 0; r < rows; ++r) sum += table[r * at_once * across + i];
        const Index channel = first_channel + i % across;
        if (channel < arguments.channels) {
          arguments
              .partials[(member * (taps + 2) + first + i / across) * arguments.channels + channel] =
              sum;
        }
      }
    }
  }

  __device__ void walk(Index member, bool idle) {
    const Offset all = arguments.batch * arguments.residues * arguments.strips;
    const Offset begin = member * arguments.part, end = min(begin + Offset(arguments.part), all);
    int slot = lane();
#pragma unroll 1
    for (Offset first = begin - behind; first < end + ahead; first += Config::lanes) {
      const Offset counted = first + lane(), following = counted - ahead;
      if (!idle && counted >= 0 && counted < min(end + ahead, all)) {
        pass_activation(counted, slot, counted >= begin && counted < end);
      }
      __syncthreads();
      if (!idle && following >= begin && following < end) {
        write_input_gradient(following, slot < ahead ? slot - ahead + ring : slot - ahead);
      }
      slot += slot + Config::lanes < ring ? Config::lanes : Config::lanes - ring;
    }
  }

 public:
  using Arguments = DepthwiseArguments<Config>;
  using Base::Base;

  __device__ static void run(const Arguments& arguments) {
    const Index slabs = (arguments.channels / owned + Config::columns - 1) / Config::columns;
    const Index member = blockIdx.x / slabs;
    const Index first_channel = blockIdx.x % slabs * Config::columns * owned;
    const Index channel = first_channel + column() * owned;
    const bool idle = !Config::planar && channel >= arguments.channels;
    depthwise_backward own(arguments, idle ? 0 : channel);
    own.walk(member, idle);
    own.write_partials(member, first_channel);
  }
};

template <class Config>
struct depthwise_finish {
  using Arguments = DepthwiseArguments<Config>;
  using Index = typename Config::Index;

  __device__ static void run(const Arguments& arguments) {
    const Index sums = (arguments.width + 2) * arguments.channels;
    const Index item = (Index(blockIdx.x) * Config::threads + threadIdx.x) / Config::helpers;
    float sum = 0.f;
#pragma unroll 8
    for (Index member = threadIdx.x % Config::helpers; item < sums && member < arguments.team;
         member += Config::helpers) {
      sum += arguments.partials[member * sums + item];
    }
    sum = merge_in_warp<Config::helpers>(Sums{sum, 0.f}).plain;
    if (item >= sums || threadIdx.x % Config::helpers) return;
    const Index tap = item / arguments.channels, channel = item % arguments.channels;
    if (tap < arguments.width) {
      arguments.grad_weight[channel * arguments.width + tap] = narrow<typename Config::Weight>(sum);
    } else if (tap == arguments.width) {
      if (arguments.grad_bias) arguments.grad_bias[channel] = narrow<typename Config::Bias>(sum);
    } else if (arguments.grad_input_bias) {
      arguments.grad_input_bias[channel] = narrow<typename Config::InputBias>(sum);
    }
  }
};

}  // namespace kernels

#include "depthwise/depthwise_wide.cuh"
