// The arguments of the 2-D depthwise kernels, and how a thread reaches its part of an image.
#pragma once

#include "common/reduce.cuh"

template <class Config>
struct Depthwise2dArguments {
  using Index = typename Config::Index;
  using Element = typename Config::Element;

  Index batch, height, width, output_height, output_width, top;
  Index strips, bands;
  Index steps, steps_of_sample;  // each is one stride
  Index team;
  const Element *x, *grad_y;
  Element *y, *grad_x;
  const typename Config::Weight* weight;
  const typename Config::Bias* bias;
  const typename Config::InputBias* input_bias;
  const typename Config::Norm *mean, *variance, *gain, *offset;
  float eps;
  typename Config::Weight* grad_weight;
  typename Config::Bias* grad_bias;
  typename Config::InputBias* grad_input_bias;
  float* partials;  // [member][sum][channel]; the sums are each tap's, the bias's, the input bias's

  // The bias and any norm after it come to a factor for a channel's weights, and a term to add.
  __device__ float2 affine_of(Index channel) const {
    const float term = bias ? widen(bias[channel]) : 0.f;
    if (!mean) return {1.f, term};
    const float factor = widen(gain[channel]) * rsqrtf(widen(variance[channel]) + eps);
    return {factor, (term - widen(mean[channel])) * factor + widen(offset[channel])};
  }
};

// One vector of channels of one sample.
template <class Config>
struct Plane {
  using Index = typename Config::Index;
  // In elements. As a constant, the distance of neighbouring columns costs a load no instruction.
  static constexpr Index step = Config::channels_last ? Config::channels : 1;

  int height, width;
  Index origin;

  __device__ Plane(Index sample, Index channel, int height, int width)
      : height(height), width(width) {
    const Index area = Index(height) * width;
    origin = sample * Config::channels * area + channel * (Config::channels_last ? 1 : area);
  }

  __device__ bool has(int row, int column) const {
    return unsigned(row) < unsigned(height) && unsigned(column) < unsigned(width);
  }
  __device__ Index place(int row, int column) const {
    return origin + (Index(row) * width + column) * step;
  }
};

// `count` neighbouring columns of a plane, the first of which lies `first` from a given one.
// Outside some of the plane's rows, and beyond its edges, it reads zeros and writes nothing.
//
// One access moves a piece: the vector of one position if the image is channels-last, and otherwise
// a `run` of columns. The width, and the given column, are multiples of the run.
template <class Config, int run, int count, int first = 0>
class Columns {
  using Element = typename Config::Element;
  using Offset = decltype(as_signed(typename Config::Index()));
  using Piece = Vector<Element, Config::vector * run>;
  static constexpr int lead = (first % run + run) % run, size = (lead + count + run - 1) / run;
  static constexpr bool is_half_a_word = sizeof(Piece) == 2;

  Offset start, pitch;
  int low;
  unsigned rows, present = 0;  // one bit for each piece

  __device__ unsigned present_in(int row) const { return unsigned(row - low) < rows ? present : 0; }

  // Calls visit(i, address) for each piece that exists.
  template <class T, class Visit>
  __device__ void each_piece(T* tensor, int row, Visit visit) const {
    const unsigned bits = present_in(row);
    tensor += Offset(start + typename Config::Index(row) * pitch);
    unrolled<size>([&](int i) {
      if (bits >> i & 1) visit(i, tensor + i * run * Plane<Config>::step);
    });
  }

 public:
  struct Row {
    // Each takes whole registers, which spares the instructions that would pack two into one.
    Vector<Element, Piece::length << is_half_a_word> pieces[size] = {};

    __device__ float operator()(int column, int element) const {
      return pieces[(lead + column) / run][(lead + column) % run + element];
    }
  };

  __device__ Columns(const Plane<Config>& plane, int column, int begin, int end)
      : start(plane.place(0, column + first - lead)),
        pitch(plane.width * plane.step),
        low(max(begin, 0)),
        rows(max(min(end, plane.height) - low, 0)) {
    unrolled<size>([&](int i) { present |= plane.has(0, column + first - lead + i * run) << i; });
    // Otherwise the compiler would work these out again for each row.
    asm volatile("" : "+r"(present), "+r"(rows));
  }

  __device__ bool has(int row, int column) const {
    return present_in(row) >> (lead + column) / run & 1;
  }

  __device__ Row load(const Element* tensor, int row) const {
    Row found;
    each_piece(tensor, row, [&](int i, const Element* address) {
      found.pieces[i].raw = Piece::template load<false>(address, 0).raw;
    });
    return found;
  }

  // Only so many columns from the given one on. The others are the neighbours' to fetch.
  template <int own = count>
  __device__ void prefetch(const Element* tensor, int row) const {
    constexpr int begin = (lead - first) / run, end = at_most(size, (lead - first + own) / run);
    // The lanes that share a sector take its pieces in turn.
    constexpr int sharing = Config::channels_last ? at_most(Config::lanes, 32 / sizeof(Piece)) : 1;
    const unsigned turn = threadIdx.x % Config::lanes % sharing;
    const unsigned bits = present_in(row) % (1u << end) >> turn;
    tensor += Offset(start + typename Config::Index(row) * pitch + turn * Plane<Config>::step);
    // Otherwise the compiler would add this up again for each piece.
    asm volatile("" : "+l"(tensor));
    unrolled<(end - begin + sharing - 1) / sharing>([&](int round) {
      const int i = begin + round * sharing;
      if (bits >> i & 1) prefetch_to_l2(tensor + i * run * Plane<Config>::step);
    });
  }

  // `values` has the vector of each column in turn.
  __device__ void store(Element* tensor, int row,
                        const float (&values)[count * Config::vector]) const {
    each_piece(tensor, row, [&](int i, Element* address) {
      float piece[Piece::length];
      unrolled<Piece::length>([&](int k) { piece[k] = values[i * Piece::length + k]; });
      Piece::pack(piece).template store<false>(address, 0);
    });
  }
};
