// Who owns what in a pool.
//
// A thread stays with one column (a channel if the layout is planar, a vector of channels if not)
// and steps through cells, of which each block has one part. Cells tile the input without overlap,
// so that every value is counted, or written, once.
//
// A narrow cell costs more to find than to compute. So a thread may take it in a `stack` of
// neighbouring samples at once, which then counts as one cell.
#pragma once

#include "common/sweep.cuh"

template <class Config>
struct PoolArguments {
  using Index = typename Config::Index;
  using Element = typename Config::Element;

  Index batch, channels, height, width, pooled_height, pooled_width;
  Index cell_rows, cell_columns;  // of one sample
  Index cells;                    // of all stacks
  Index part, team;
  float eps;
  const Element *x, *direct;
  Element *winners, *y, *grad_x;
  typename Config::Tap* taps;
  const float *weight, *bias, *shift, *grad_weight, *grad_bias;
  const typename Config::Running *running_mean, *running_var;
  float2 *statistics, *partials;
  float* counts;  // [member]
};

// What both kernels share: where a thread is, and how it finds its way in the two tensors.
template <class Config>
struct Place {
  using Index = typename Config::Index;
  using Element = typename Config::Element;
  using Shape = Tile<Config>;
  using Data = Vector<Element, Config::vector>;

  struct alignas(at_most(16, Config::vector * sizeof(typename Config::Tap))) Taps {
    typename Config::Tap of[Config::vector];
  };
  struct Cell {
    Index sample;
    int row, column;
  };
  // One cell in so many samples, from that of `base` on.
  template <int size>
  struct Stack {
    Cell base;
  };

  const PoolArguments<Config>& arguments;
  Index member, first_channel, channel, first_cell, end_cell;
  int width;

  __device__ explicit Place(const PoolArguments<Config>& arguments) : arguments(arguments) {
    const Index slabs = gridDim.x / arguments.team;
    member = blockIdx.x / slabs;
    first_channel = blockIdx.x % slabs * Shape::width;
    width = min(Index(Shape::width), arguments.channels - first_channel);
    const bool idle = Shape::column() * Config::vector >= width || Shape::lane() >= Config::lanes;
    channel = first_channel + (idle ? 0 : Shape::column() * Config::vector);
    first_cell = member * arguments.part + Shape::lane();
    end_cell = idle ? 0 : min(arguments.cells, (member + 1) * arguments.part);
  }

  __device__ Cell cell(Index number) const {
    const Index row = number / arguments.cell_columns;
    return {row / arguments.cell_rows * Config::stack, int(row % arguments.cell_rows),
            int(number % arguments.cell_columns)};
  }

  // Calls take(stacks) for all of the thread's cells, with as many at once as the plan says.
  template <class Take>
  __device__ void each_batch(Take take) const {
    constexpr int count = Config::unroll, reach = (count - 1) * Config::lanes;
    Index first = first_cell;
#pragma unroll 1
    for (; first + reach < end_cell; first += reach + Config::lanes) {
      Stack<Config::stack> stacks[count];
      unrolled<count>([&](int i) { stacks[i] = {cell(first + i * Config::lanes)}; });
      const Index end = stacks[count - 1].base.sample + Config::stack;
      if (Config::stack > 1 && end > arguments.batch) break;
      take(stacks);
    }
    if constexpr (count * Config::stack > 1) each_alone(first, take);
  }

  template <class Take>
  __device__ void each_alone(Index first, Take take) const {
#pragma unroll 1
    for (; first < end_cell; first += Config::lanes) {
      Stack<1> one[1] = {{cell(first)}};
      const Index end = min(one[0].base.sample + Config::stack, arguments.batch);
#pragma unroll 1
      do take(one);
      while (Config::stack > 1 && ++one[0].base.sample < end);
    }
  }

  // In vectors. A row or a column of -1 wraps round, and comes right again when one is added.
  __device__ Index offset(Index sample, int row, int column, Index height, Index width) const {
    if constexpr (Config::planar) {
      return ((sample * arguments.channels + channel) * height + row) * width + column;
    } else {
      const Index pixel = (sample * height + row) * width + column;
      return pixel * (arguments.channels / Config::vector) + channel / Config::vector;
    }
  }
  __device__ Index input(Index sample, int row, int column) const {
    return offset(sample, row, column, arguments.height, arguments.width);
  }
  __device__ Index pooled(Index sample, int row, int column) const {
    return offset(sample, row, column, arguments.pooled_height, arguments.pooled_width);
  }
  // From one sample to the next.
  __device__ Index input_step() const { return input(1, 0, 0) - input(0, 0, 0); }
  __device__ Index pooled_step() const { return pooled(1, 0, 0) - pooled(0, 0, 0); }
  __device__ static int nearest(int place, bool may_be_negative, int length) {
    return min(may_be_negative ? max(place, 0) : place, length - 1);
  }
  __device__ bool in_input(int row, int column) const {
    return unsigned(row) < arguments.height && unsigned(column) < arguments.width;
  }
  __device__ bool in_pooled(int row, int column) const {
    return unsigned(row) < arguments.pooled_height && unsigned(column) < arguments.pooled_width;
  }

  // In a planar layout of even width, a cell's two neighbouring values travel together.
  __device__ void load_pair(Index offset, Data& left, Data& right) const {
    if constexpr (Config::paired) {
      const auto pair = Vector<Element, 2>::template load<false>(arguments.x, offset / 2);
      left = reinterpret_cast<const Data*>(&pair)[0];
      right = reinterpret_cast<const Data*>(&pair)[1];
    }
  }
};
