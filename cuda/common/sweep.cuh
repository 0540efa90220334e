// Who owns what in a normalisation, which reduces over a slab of channels and then rewrites it.
//
// A slab is a few neighbouring channels at all their positions. A team of blocks shares a slab's
// positions, one part for each member. Within a block, a thread stays with one column (a channel
// if the layout is planar, a vector of channels if not) and steps through the part in strides of
// `lanes`. hybridops/_ops/norm/problem.py tells how tensors map to channels and positions.
//
// Stage::fused does everything in one launch: see fused.cuh. Stage::reduce and Stage::apply are the
// two halves as launches of their own, with `finish` between them. They need no block to wait for
// another, and no slab to hold whole groups. A reduction whose blocks have whole groups of one
// channel, and that nothing waits for, `records` its results by itself.
//
// In a `crossed` sweep, which is split and not planar, the gradient alone is planar. A thread's
// batch is then a square: as many neighbouring positions as its vector has channels. It reads the
// gradient's square by channels, and turns it in its registers.
//
// What is computed is up to a Pass: Forward or Backward, in norm.cu or scale_shift.cu.
#pragma once

#include "common/place.cuh"
#include "common/reduce.cuh"

enum class Stage { reduce, finish, apply, fused };

template <class Index>
struct Extents {
  Index channels;   // of one domain
  Index positions;  // of one channel; counted in vectors if the layout is planar
  Index run;        // planar: the positions of a channel that lie together
  Index slabs;      // of all domains
  Index part;       // positions for each member of a team; if cyclic, those of whole cycles
  Index team;
  Index group_size;     // in channels
  Index plane;          // ragged: the elements of a run
  Index spatial;        // crossed: the positions of one sample
  Index x_gap;          // not planar: the vectors that x leaves out after each position
  Index grad_y_gap;     // the same for the gradient
  Index elements;       // of the tensor
  Index inverse_run;    // (2^32 - 1) / run
  float2* partials;     // [channel][member]
  const float* counts;  // [member]: how many values a partial has, where positions do not tell
};

// A `Config::group` of 0 serves groups of any size, in the split form.
template <class Config, class Index>
__device__ Index size_of_group(const Extents<Index>& extents) {
  return Config::group ? Config::group : extents.group_size;
}

// The positions that member `member` reduces. In a `cyclic` team, the members take a step each in
// turn, so that the whole team moves through memory together. Otherwise a part is one stretch.
template <class Config, class Index>
__device__ Index share_of(const Extents<Index>& extents, Index member) {
  if constexpr (Config::cyclic) {
    const Index rest = extents.positions - extents.part * extents.team;
    return extents.part + min(rest - min(rest, member * Config::lanes), Index(Config::lanes));
  }
  return min(extents.part, extents.positions - member * extents.part);
}

// A multiplication takes a fifth of the time of a division, and is at most 1 too small.
template <class Index>
__device__ Index run_of(const Extents<Index>& extents, Index position) {
  if constexpr (sizeof(Index) == 8) return position / extents.run;
  const Index rough = __umulhi(position, extents.inverse_run);
  return rough + (position - rough * extents.run >= extents.run);
}

// How many values of one channel a member reduces.
template <class Config, class Index>
__device__ float values_of(const Extents<Index>& extents, Index member) {
  constexpr int values_per_position = Config::planar ? Config::vector : 1;
  const Index share = share_of<Config>(extents, member), first = member * extents.part;
  if (!extents.plane) return share * values_per_position;
  const auto values_before = [&](Index position) {
    const Index run = run_of(extents, position);
    const Index whole = min(position - run * extents.run, extents.plane / values_per_position - 1);
    return run * extents.plane + whole * values_per_position;
  };
  return values_before(first + share) - values_before(first);
}

template <class Config, class Index>
__device__ int batches_of(const Extents<Index>& extents, Index member) {
  return (share_of<Config>(extents, member) - 1) / (Config::lanes * Config::unroll) + 1;
}

template <class Config>
struct Tile {
  // Signed, so that the compiler may fold a constant step into the instruction.
  using Offset = decltype(as_signed(typename Config::Index()));
  static constexpr int channels_per_thread = Config::planar ? 1 : Config::vector;
  static constexpr int width = Config::columns * channels_per_thread;
  static constexpr int values_per_position = Config::planar ? Config::vector : 1;

  __device__ static int column() {
    return Config::planar ? threadIdx.x / Config::lanes : threadIdx.x % Config::columns;
  }
  __device__ static int lane() {
    return Config::planar ? threadIdx.x % Config::lanes : threadIdx.x / Config::columns;
  }
  // Which of the thread's channels an element of its vector belongs to.
  __device__ static constexpr int channel_of(int element) { return Config::planar ? 0 : element; }
  // The place in the slab of the thread's channel `own`. Idle threads get a valid one.
  __device__ static int slot(int own) {
    return min(column(), Config::columns - 1) * channels_per_thread + own;
  }
};

// One thread's way through one slab.
template <class Config>
struct Walk {
  using Index = typename Config::Index;
  using Shape = Tile<Config>;
  using Offset = typename Shape::Offset;
  using Data = Vector<typename Config::Element, Config::vector>;

  // The neighbouring positions that a thread takes.
  static constexpr int side = Config::crossed ? Config::vector : 1;

  Index first_channel;  // counted through all domains
  int width;            // the last slab of a domain may be narrow
  int steps = 0;
  Index origin, first_position, first_row;

  __device__ Walk(const Extents<Index>& extents, Index slab, Index member) {
    const Index slabs_per_domain = (extents.channels + Shape::width - 1) / Shape::width;
    const Index domain = Config::planar || !Config::per_sample ? 0 : slab / slabs_per_domain;
    const Index channel = (slab - domain * slabs_per_domain) * Shape::width;
    first_channel = domain * extents.channels + channel;
    width = min(Index(Shape::width), extents.channels - channel);
    first_position =
        member * (Config::cyclic ? Config::lanes : extents.part) + Shape::lane() * side;
    if (slab < extents.slabs && Shape::column() * Shape::channels_per_thread < width &&
        Shape::lane() < Config::lanes) {
      const Index share = share_of<Config>(extents, member) / side;
      steps = (share + Config::lanes - 1 - Shape::lane()) / Config::lanes * side;
    }
    if constexpr (Config::ragged) {
      origin = (channel + Shape::column()) * extents.plane;
    } else if constexpr (Config::planar) {
      origin = (channel + Shape::column()) * extents.run + (Config::one_run ? first_position : 0);
    } else {
      first_row = domain * extents.positions + first_position;
      origin = (first_row * extents.channels + channel) / Config::vector + Shape::column();
    }
  }

  // The place in a `stream` of the Pass, which may have a gap, or else in a dense tensor.
  __device__ auto place(const Extents<Index>& extents, int step, int stream = -1) const {
    using Whole = WholePlace<Data, Offset>;
    const Index gap = stream == 0 ? extents.x_gap : stream == 1 ? extents.grad_y_gap : 0;
    const Index stride = Config::lanes * (Config::cyclic ? extents.team : 1);
    const Index position = first_position + Index(step) * stride;
    if constexpr (Config::ragged) {
      const Index run = Config::one_run ? 0 : run_of(extents, position);
      return RaggedPlace<Data, Offset>(origin + run * (extents.channels * extents.plane),
                                       position - run * extents.run, extents.plane, extents.run,
                                       extents.elements);
    } else if constexpr (Config::crossed) {
      const Index rows = Index(step) / side * (side * stride) + Index(step) % side;
      return Whole{
          Offset(origin + first_row * gap + rows * (extents.channels / Config::vector + gap))};
    } else if constexpr (!Config::planar) {
      return Whole{Offset(origin + first_row * gap +
                          Index(step) * ((extents.channels / Config::vector + gap) * stride))};
    } else if constexpr (Config::one_run) {
      return Whole{Offset(origin) + Offset(step) * Offset(stride)};
    } else {
      const Index skipped = run_of(extents, position) * ((extents.channels - 1) * extents.run);
      return Whole{Offset(origin + position + skipped)};
    }
  }

  // In a planar tensor, the first vector of the square that begins at this step.
  __device__ Index square_at(const Extents<Index>& extents, int step) const {
    const Index row = first_channel / extents.channels * extents.positions + first_position +
                      Index(step) * Config::lanes;
    const Index channel = first_channel % extents.channels + Shape::slot(0);
    const Index plane = row / extents.spatial * extents.channels + channel;
    return (plane * extents.spatial + row % extents.spatial) / side;
  }

  // A square leaves no registers for the next one's loads, so L2 fetches that meanwhile. Threads
  // whose vectors share a line ask for different lines.
  template <class T>
  __device__ void prefetch_square(const Extents<Index>& extents, int step, const T* planar,
                                  const T* rows) const {
    if (step < 0 || step >= steps) return;
    const Index line = square_at(extents, step) + Shape::lane() % side * (extents.spatial / side);
    prefetch_to_l2(planar + line * side);
    if (rows) place(extents, step + Shape::column() % side, 0).prefetch(rows);
  }

  // That square, as one vector for each position.
  template <bool last_use, class T>
  __device__ void load_square(const Extents<Index>& extents, int step, const T* tensor,
                              Vector<T, side> (&square)[side]) const {
    const Index start = square_at(extents, step);
#pragma unroll
    for (int own = 0; own < side; ++own) {
      const auto line =
          Vector<T, side>::template load<last_use>(tensor, start + own * (extents.spatial / side));
#pragma unroll
      for (int i = 0; i < side; ++i)
        reinterpret_cast<T*>(&square[i])[own] = reinterpret_cast<const T*>(&line)[i];
    }
  }
};

// Merges the threads' partial_of(own), and calls emit(slot, partial) for `width` channels. Where a
// `bundle` of neighbouring channels has one partial, all three count bundles.
template <class Config, int bundle = 1, class PartialOf, class Emit>
__device__ void merge_block(int width, PartialOf partial_of, Emit emit) {
  using Shape = Tile<Config>;
  if constexpr (Config::planar) {
    const auto partial = merge_neighbours<Config::lanes>(partial_of(0));
    if (Shape::lane() == 0 && Shape::column() < width) emit(Shape::column(), partial);
  } else {
    // Where a warp spans a row or more, shuffles merge them first, and save shared memory.
    constexpr bool by_warp = Config::columns <= 32;
    constexpr int rows = by_warp ? Config::threads / 32 : Config::lanes;
    constexpr int owned = Config::vector / bundle, slots = Config::columns * owned;
    __shared__ float2 pairs[rows][slots + 1];  // the odd pitch spreads a column over banks
    __shared__ float counts[rows][Config::columns];
    const int row = by_warp ? threadIdx.x / 32 : Shape::lane();
    const bool writes = by_warp ? threadIdx.x % 32 < Config::columns : row < rows;
    Several<decltype(partial_of(0)), owned> all;
#pragma unroll
    for (int own = 0; own < owned; ++own) all.each[own] = partial_of(own);
    if constexpr (by_warp) all = merge_in_warp<32, Config::columns>(all);
    if (writes) {
#pragma unroll
      for (int own = 0; own < owned; ++own)
        pairs[row][own * Config::columns + Shape::column()] = all.each[own].pair();
      if constexpr (same_type<decltype(partial_of(0)), Moments>)
        counts[row][Shape::column()] = all.each[0].count;
    }
    __syncthreads();
    constexpr int helpers = at_most(at_most(32, floor_power_of_two(2 * rows - 1)),
                                    floor_power_of_two(Config::threads / slots));
    constexpr int in_flight =
        at_most(4, floor_power_of_two(2 * ((rows + helpers - 1) / helpers) - 1));
    merge_items<Config::threads, helpers, in_flight>(
        width, rows,
        [&](int slot, int row) {
          const int column = slot / owned;
          const int place = slot % owned * Config::columns + column;
          return decltype(partial_of(0))::from(counts[row][column], pairs[row][place]);
        },
        [&](int slot, auto partial, int helper) {
          if (helper == 0) emit(slot, partial);
        });
  }
}

// Stage::finish. A block merges a few groups and records their results.
template <class Config, class Pass>
struct Finish {
  using Arguments = typename Pass::Arguments;
  using Index = typename Config::Index;

  __device__ static void run(const Arguments& arguments) {
    constexpr int groups_per_block = Config::threads / Config::helpers;
    const Index first = Index(blockIdx.x) * groups_per_block;
    const Index size = size_of_group<Config>(arguments), team = arguments.team;
    Pass pass{arguments, nullptr, first * size};
    const float2* partials = arguments.partials + pass.first_channel * arguments.team;
    merge_items<Config::threads, Config::helpers, 8>(
        min(Index(groups_per_block), arguments.groups - first), size * team,
        [&](int group, Index i) {
          const Index member = Config::group == 1 ? i : i % team;
          const Index channel = Config::group == 1 ? 0 : i / team;
          const float values =
              arguments.counts ? arguments.counts[member] : values_of<Config>(arguments, member);
          const auto partial = Pass::Partial::from(values, partials[group * size * team + i]);
          return pass.contribution(group * size + channel, partial);
        },
        [&](int group, auto total, int helper) {
          if (helper == 0) pass.record(first + group, total);
        });
  }
};

// Whole batches get code of their own, without a branch for each step. Where many warps hide one
// another's delays, only narrow vectors need that.
template <class Config, class Body>
__device__ void with_count(int count, Body body) {
  if ((Config::stage == Stage::fused || Config::vector <= 2 || Config::crossed) &&
      count >= Config::unroll) {
    body(Config::unroll);
  } else if (Config::crossed) {
    body(0);
  } else {
    body(min(count, Config::unroll));
  }
}

// A block's first slab, and its place in its team.
template <class Config>
struct Seat {
  using Index = typename Config::Index;
  Index slab, member;

  // Neighbouring blocks take neighbouring memory, of so many slabs `across`. A launch that writes
  // starts at the end, which L2 may still hold from the launch before.
  __device__ Seat(Index team, Index across) {
    const Index block = Config::stage != Stage::reduce ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    member = block / across % team;
    slab = block / across / team * across + block % across;
  }
};

// A thread's share of what the block must know of a slab's channels. It is loaded when this is
// made, and nothing waits for that until it is entered in the block's table.
template <class Config, class Pass>
class Description {
  static constexpr int count = (Tile<Config>::width + Config::threads - 1) / Config::threads;
  typename Pass::Facts facts[count];

 public:
  __device__ Description(const Pass& pass, const Walk<Config>& walk) {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int slot = i * Config::threads + threadIdx.x;
      if (slot < walk.width) facts[i] = pass.look_up(walk.first_channel + slot);
    }
  }

  __device__ void enter(Pass& pass, const Walk<Config>& walk, bool leader) const {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const int slot = i * Config::threads + threadIdx.x;
      if (slot < walk.width) pass.describe(slot, facts[i], leader);
    }
  }
};

// Stage::reduce and Stage::apply.
template <class Config, class Pass>
class Half {
  using Index = typename Config::Index;
  using Item = typename Pass::Item;
  static constexpr int unroll = Config::unroll;
  static constexpr bool applying = Config::stage == Stage::apply;

  // All loads of a batch are in flight together.
  __device__ static void gather(const Pass& pass, const Walk<Config>& walk, int first, int count,
                                Item (&items)[unroll]) {
    constexpr bool last_use = (applying || Config::frozen) && Config::streaming;
#pragma unroll
    for (int i = 0; i < unroll; ++i) {
      if (i >= count) continue;
#pragma unroll
      for (int stream = 0; stream < Pass::streams - Config::crossed; ++stream) {
        const auto place = walk.place(pass.arguments, first + i, stream);
        items[i].data[stream] = place.template load<last_use>(pass.source(stream));
      }
      pass.template load_rest<applying>(items[i], walk.place(pass.arguments, first + i));
    }
    // The gradient is the last stream.
    if constexpr (Config::crossed) {
      if (count <= 0) return;
      typename Pass::Data square[unroll];
      walk.template load_square<last_use>(pass.arguments, first, pass.source(Pass::streams - 1),
                                          square);
#pragma unroll
      for (int i = 0; i < unroll; ++i) items[i].data[Pass::streams - 1] = square[i];
      walk.prefetch_square(pass.arguments, first + (applying ? -unroll : unroll),
                           pass.source(Pass::streams - 1),
                           Pass::streams > 1 ? pass.source(0) : nullptr);
    }
  }

  __device__ static void reduce(Pass& pass, const Walk<Config>& walk, Index member) {
    const auto& arguments = pass.arguments;
    pass.begin_reduce();
#pragma unroll 1
    for (int first = 0; first < walk.steps; first += unroll) {
      with_count<Config>(walk.steps - first, [&](int count) {
        Item items[unroll];
        gather(pass, walk, first, count, items);
        pass.accumulate(
            items, count, [&](int i) { return walk.place(arguments, first + i); },
            [](int, auto) {});
      });
    }
    merge_block<Config>(
        walk.width, [&](int own) { return pass.partial(own); },
        [&](int slot, auto partial) {
          const Index channel = walk.first_channel + slot;
          if constexpr (Config::records) {
            pass.record(channel, partial);
          } else {
            arguments.partials[channel * arguments.team + member] = partial.pair();
          }
        });
  }

  // Every thread of the block takes as many batches, because a Pass may shuffle.
  __device__ static void apply(Pass& pass, const Walk<Config>& walk, Index member) {
    __syncthreads();
    pass.begin_apply();
#pragma unroll 1
    for (int batch = batches_of<Config>(pass.arguments, member) - 1; batch >= 0; --batch) {
      const int first = batch * unroll;
      with_count<Config>(walk.steps - first, [&](int count) {
        Item items[unroll];
        gather(pass, walk, first, count, items);
#pragma unroll
        for (int i = 0; i < unroll; ++i) {
          pass.template apply<false>(items[i], walk.place(pass.arguments, first + i), i < count);
        }
      });
    }
    pass.end_apply(walk.width, member);
  }

 public:
  using Arguments = typename Pass::Arguments;

  __device__ static void run(const Arguments& arguments) {
    __shared__ typename Pass::Table table;
    Pass pass{arguments, &table};
    constexpr int width = Tile<Config>::width;
    const Seat<Config> seat(arguments.team,
                            Config::planar ? 1 : (arguments.channels + width - 1) / width);
    const Walk<Config> walk(arguments, seat.slab, seat.member);
    pass.first_channel = walk.first_channel;
    Description<Config, Pass>(pass, walk).enter(pass, walk, seat.member == 0);
    if constexpr (applying) {
      apply(pass, walk, seat.member);
    } else {
      reduce(pass, walk, seat.member);
    }
  }
};
