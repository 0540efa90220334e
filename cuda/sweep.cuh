// The loop of every normalisation: reduce over a slab of channels, then rewrite it.
//
// A slab is a few neighbouring channels at all their positions. A team of blocks shares a slab's
// positions, one part for each member. Within a block, a thread stays with one column (a channel
// if the layout is planar, a vector of channels if not) and steps through the part in strides of
// `lanes`. hybridops/_norm_problem.py tells how tensors map to channels and positions.
//
// Stage::fused does everything in one launch. A thread keeps its first `kept` vectors in shared
// memory, so these cross memory once; it reads the others again, latest first, while L2 may
// still hold them. As it writes a kept vector out, it fetches one of its next slab into that slot.
// Stage::reduce and Stage::apply are the two halves as launches of their own, with `finish` between
// them. They need no block to wait for another, and no slab to hold whole groups. A reduction whose
// blocks have whole groups of one channel, and that nothing waits for, `records` its results by
// itself.
//
// What is computed is up to a Pass: Forward or Backward, in norm.cu.
#pragma once

#include "reduce.cuh"
#include "vector.cuh"

enum class Stage { reduce, finish, apply, fused };
enum class Meeting { none, cluster, counter };

template <class Index>
struct Extents {
  Index channels;   // of one domain
  Index positions;  // of one channel; counted in vectors if the layout is planar
  Index run;        // planar: the positions of a channel that lie together
  Index slabs;      // of all domains
  Index part;       // positions for each member of a team
  Index team;
  Index group_size;  // in channels
  Index kept;
  float2* partials;     // [channel][member]
  unsigned* counters;   // [slab]
  const float* counts;  // [member]: how many values a partial has, where positions do not tell
};

// A `Config::group` of 0 serves groups of any size, in the split form.
template <class Config, class Index>
__device__ Index size_of_group(const Extents<Index>& extents) {
  return Config::group ? Config::group : extents.group_size;
}

// The positions that member `member` reduces.
template <class Index>
__device__ Index share_of(const Extents<Index>& extents, Index member) {
  return min(extents.part, extents.positions - member * extents.part);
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

  Index first_channel;  // counted through all domains
  int width;            // the last slab of a domain may be narrow
  int steps = 0;
  Index origin, first_position;

  __device__ Walk(const Extents<Index>& extents, Index slab, Index member) {
    const Index slabs_per_domain = (extents.channels + Shape::width - 1) / Shape::width;
    const Index domain = Config::planar || !Config::per_sample ? 0 : slab / slabs_per_domain;
    const Index channel = (slab - domain * slabs_per_domain) * Shape::width;
    first_channel = domain * extents.channels + channel;
    width = min(Index(Shape::width), extents.channels - channel);
    first_position = member * extents.part + Shape::lane();
    if (slab < extents.slabs && Shape::column() * Shape::channels_per_thread < width &&
        Shape::lane() < Config::lanes) {
      steps = (share_of(extents, member) + Config::lanes - 1 - Shape::lane()) / Config::lanes;
    }
    if constexpr (Config::planar) {
      origin = (channel + Shape::column()) * extents.run + (Config::one_run ? first_position : 0);
    } else {
      const Index position = domain * extents.positions + first_position;
      origin = (position * extents.channels + channel) / Config::vector + Shape::column();
    }
  }

  // In vectors from the start of the tensor.
  __device__ Offset offset(const Extents<Index>& extents, int step) const {
    if constexpr (!Config::planar) {
      return origin + Index(step) * (extents.channels / Config::vector * Config::lanes);
    } else if constexpr (Config::one_run) {
      return Offset(origin) + Offset(step) * Config::lanes;
    } else {
      const Index position = first_position + Index(step) * Config::lanes;
      return origin + position + position / extents.run * ((extents.channels - 1) * extents.run);
    }
  }
};

// Merges the threads' partial_of(own), and calls emit(slot, partial) for `width` channels.
template <class Config, class PartialOf, class Emit>
__device__ void merge_block(int width, PartialOf partial_of, Emit emit) {
  using Shape = Tile<Config>;
  if constexpr (Config::planar) {
    const auto partial = merge_neighbours<Config::lanes>(partial_of(0));
    if (Shape::lane() == 0 && Shape::column() < width) emit(Shape::column(), partial);
  } else {
    // Where a warp spans whole rows, shuffles merge them first, and save shared memory.
    constexpr bool by_warp = 32 % Config::columns == 0;
    constexpr int rows = by_warp ? Config::threads / 32 : Config::lanes;
    __shared__ float2 pairs[rows][Shape::width + 1];  // the odd pitch spreads a column over banks
    __shared__ float counts[rows];
    const int row = by_warp ? threadIdx.x / 32 : Shape::lane();
    const bool writes = by_warp ? threadIdx.x % 32 < Config::columns : row < rows;
#pragma unroll
    for (int own = 0; own < Config::vector; ++own) {
      auto partial = partial_of(own);
      if constexpr (by_warp) partial = merge_in_warp<32, Config::columns>(partial);
      if (writes) pairs[row][own * Config::columns + Shape::column()] = partial.pair();
      if constexpr (same_type<decltype(partial), Moments>) {
        if (writes && own == 0 && Shape::column() == 0) counts[row] = partial.count;
      }
    }
    __syncthreads();
    constexpr int helpers = at_most(32, floor_power_of_two(Config::threads / Shape::width));
    constexpr int in_flight = at_most(4, floor_power_of_two(rows / helpers));
    merge_items<Config::threads, helpers, in_flight>(
        width, rows,
        [&](int slot, int row) {
          const int place = slot % Config::vector * Config::columns + slot / Config::vector;
          return decltype(partial_of(0))::from(counts[row], pairs[row][place]);
        },
        [&](int slot, auto partial, int helper) {
          if (helper == 0) emit(slot, partial);
        });
  }
}

// Merges the partials of `groups` groups; `fetch(i)` reads pair `i`, counted from the first group.
template <class Config, int helpers, int in_flight, class Pass, class Fetch, class Emit>
__device__ void merge_groups(const Pass& pass, int groups, typename Config::Index team, Fetch fetch,
                             Emit emit) {
  using Index = typename Config::Index;
  const Extents<Index>& extents = pass.arguments;
  const Index size = size_of_group<Config>(extents), count = size * team;
  merge_items<Config::threads, helpers, in_flight>(
      groups, count,
      [&](int group, Index i) {
        const Index member = Config::group == 1 ? i : i % team;
        const Index channel = Config::group == 1 ? 0 : i / team;
        const float values = extents.counts
                                 ? extents.counts[member]
                                 : share_of(extents, member) * Tile<Config>::values_per_position;
        return pass.contribution(group * size + channel,
                                 Pass::Partial::from(values, fetch(group * count + i)));
      },
      emit);
}

// Stage::finish. A block merges a few groups and records their results.
template <class Config, class Pass>
struct Finish {
  using Arguments = typename Pass::Arguments;
  using Index = typename Config::Index;

  __device__ static void run(const Arguments& arguments) {
    constexpr int groups_per_block = Config::threads / Config::helpers;
    const Index first = Index(blockIdx.x) * groups_per_block;
    Pass pass{arguments, nullptr, first * size_of_group<Config>(arguments)};
    const float2* partials = arguments.partials + pass.first_channel * arguments.team;
    merge_groups<Config, Config::helpers, 8>(
        pass, min(Index(groups_per_block), arguments.groups - first), arguments.team,
        [&](Index i) { return partials[i]; },
        [&](int group, auto total, int helper) {
          if (helper == 0) pass.record(first + group, total);
        });
  }
};

template <class Config, class Pass>
class Sweep {
  using Index = typename Config::Index;
  using Shape = Tile<Config>;
  using Data = Vector<typename Config::Element, Config::vector>;
  using Item = typename Pass::Item;
  static constexpr int unroll = Config::unroll;
  // The vectors of its next slab that a thread sends for before its team meets.
  static constexpr int ahead = 4;
  static constexpr bool fused = Config::stage == Stage::fused;
  static constexpr bool alone = fused && Config::meeting == Meeting::none;

  const typename Pass::Arguments& arguments;
  Pass pass;

  __device__ Data& slot(int step, int stream) const {
    extern __shared__ uint4 slots[];
    return reinterpret_cast<Data*>(
        slots)[(step * Pass::streams + stream) * Config::threads + threadIdx.x];
  }

  __device__ int kept() const { return Config::keeps ? arguments.kept : 0; }

  __device__ Index team() const { return alone ? 1 : arguments.team; }

  // Narrow vectors have too little work each to bear a branch, so whole batches get their own code.
  template <class Body>
  __device__ static void with_count(int count, Body body) {
    if (Config::vector <= 2 && count >= unroll) {
      body(unroll);
    } else {
      body(count);
    }
  }

  __device__ void fetch_batch(const Walk<Config>& walk, int first) const {
    with_count(min(kept(), walk.steps) - first, [&](int count) {
#pragma unroll
      for (int i = 0; i < unroll; ++i) {
        if (i >= count) continue;
#pragma unroll
        for (int stream = 0; stream < Pass::streams; ++stream) {
          slot(first + i, stream).fetch(pass.source(stream), walk.offset(arguments, first + i));
        }
      }
    });
    close_batch();
  }

  __device__ void await_batch(int first) const { await_fetches((kept() - 1 - first) / unroll); }

  // Gathers the items of steps `first` and on, so that all their loads are in flight together.
  template <bool from_slots, bool applying>
  __device__ void gather(const Walk<Config>& walk, int first, int count, Item (&items)[unroll]) {
    constexpr bool last_use = (applying || Config::frozen) && Config::streaming;
#pragma unroll
    for (int i = 0; i < unroll; ++i) {
      if (i >= count) continue;
      const auto offset = walk.offset(arguments, first + i);
#pragma unroll
      for (int stream = 0; stream < Pass::streams; ++stream) {
        items[i].data[stream] = from_slots
                                    ? slot(first + i, stream)
                                    : Data::template load<last_use>(pass.source(stream), offset);
      }
      pass.template load_rest<from_slots, applying>(items[i], offset);
    }
  }

  template <bool from_slots>
  __device__ void reduce_steps(const Walk<Config>& walk, int begin, int end) {
    end = min(end, walk.steps);
#pragma unroll 1
    for (int first = begin; first < end; first += unroll) {
      if constexpr (from_slots) await_batch(first);
      with_count(min(unroll, end - first), [&](int count) {
        Item items[unroll];
        gather<from_slots, false>(walk, first, count, items);
        pass.accumulate(
            items, count, [&](int i) { return walk.offset(arguments, first + i); },
            [&](int i, Data passed) {
              if constexpr (from_slots && Pass::rewrites_last_stream) {
                slot(first + i, Pass::streams - 1) = passed;
              }
            });
      });
    }
  }

  // Every thread of the block comes here equally often, because a Pass may shuffle.
  template <bool from_slots>
  __device__ void apply_batch(const Walk<Config>& walk, int first, int end) {
    with_count(min(end, walk.steps) - first, [&](int count) {
      Item items[unroll];
      gather<from_slots, true>(walk, first, count, items);
#pragma unroll
      for (int i = 0; i < unroll; ++i) {
        pass.template apply<from_slots>(items[i], walk.offset(arguments, first + i), i < count);
      }
    });
  }

  __device__ void reduce(const Walk<Config>& walk, Index member, float2* own_partials) {
    pass.begin_reduce();
    if constexpr (Config::rereads) reduce_steps<false>(walk, kept(), walk.steps);
    if constexpr (Config::keeps) reduce_steps<true>(walk, 0, kept());
    merge_block<Config>(
        walk.width, [&](int own) { return pass.partial(own); },
        [&](int slot, auto partial) {
          if constexpr (alone) own_partials[slot] = partial.pair();
          if constexpr (Config::records) {
            pass.record(walk.first_channel + slot, partial);
          } else if constexpr (!alone || Pass::partials_outlive_kernel) {
            arguments.partials[(walk.first_channel + slot) * team() + member] = partial.pair();
          }
        });
  }

  __device__ void settle(const Walk<Config>& walk, Index slab, Index member,
                         const float2* own_partials) {
    if constexpr (alone) __syncthreads();
    if constexpr (Config::meeting == Meeting::cluster) meet_in_cluster();
    if constexpr (Config::meeting == Meeting::counter) {
      meet_at(arguments.counters + slab, arguments.team);
    }
    constexpr int groups = Shape::width / Config::group;
    constexpr int spare = at_most(32, floor_power_of_two(Config::threads / groups));
    constexpr int helpers = alone ? at_most(spare, floor_power_of_two(Config::group)) : spare;
    constexpr int in_flight = Config::meeting == Meeting::counter ? 8 : alone ? 1 : 2;
    const float2* partials = arguments.partials + walk.first_channel * arguments.team;
    merge_groups<Config, helpers, in_flight>(
        pass, walk.width / Config::group, team(),
        [&](Index i) { return alone ? own_partials[i] : __ldcg(partials + i); },
        [&](int group, auto total, int helper) {
          for (int i = helper; i < Config::group; i += helpers) {
            pass.enter(group * Config::group + i, total);
          }
          if (member == 0 && helper == 0) {
            pass.record(walk.first_channel / Config::group + group, total);
          }
        });
  }

  __device__ void apply(const Walk<Config>& walk, const Walk<Config>& next, Index member) {
    if constexpr (Config::rereads) {
      const int streamed = int((share_of(arguments, member) - 1) / Config::lanes) + 1 - kept();
#pragma unroll 1
      for (int batch = (streamed + unroll - 1) / unroll - 1; batch >= 0; --batch) {
        apply_batch<false>(walk, kept() + batch * unroll, walk.steps);
      }
    }
#pragma unroll 1
    for (int first = 0; first < kept(); first += unroll) {
      apply_batch<true>(walk, first, kept());
      if constexpr (Config::takes_turns) fetch_batch(next, first);
    }
  }

  __device__ explicit Sweep(const typename Pass::Arguments& arguments)
      : arguments(arguments), pass{arguments} {}

  __device__ void take_slabs() {
    __shared__ typename Pass::Table table;
    __shared__ float2 own_partials[Shape::width];
    pass.table = &table;

    // Neighbouring blocks take neighbouring memory. A launch that writes starts at the end, which
    // L2 may still hold from the launch before.
    const Index teams = gridDim.x / team();
    const Index block = Config::stage != Stage::reduce ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
    constexpr bool team_major = alone || Config::planar || Config::meeting == Meeting::cluster;
    const Index slabs_across = team_major ? 1
                               : fused    ? teams
                                          : (arguments.channels + Shape::width - 1) / Shape::width;
    const Index member = block / slabs_across % team();
    Index slab = block / slabs_across / team() * slabs_across + block % slabs_across;

    Walk<Config> walk(arguments, slab, member);
#pragma unroll 1
    for (int first = 0; first < kept(); first += unroll) fetch_batch(walk, first);
    while (true) {
      pass.first_channel = walk.first_channel;
#pragma unroll
      for (int first = 0; first < Shape::width; first += Config::threads) {
        if (first + threadIdx.x < walk.width) pass.describe(first + threadIdx.x, member == 0);
      }
      if constexpr (Config::stage != Stage::apply) reduce(walk, member, own_partials);
      if constexpr (Config::stage == Stage::reduce) return;

      const Walk<Config> next(arguments, slab + teams, member);
      if constexpr (Config::takes_turns) {
        // Memory would otherwise idle while the team meets.
#pragma unroll 1
        for (int step = 0; step < min(ahead, next.steps); ++step) {
#pragma unroll
          for (int stream = 0; stream < Pass::streams; ++stream) {
            prefetch_to_l2(reinterpret_cast<const Data*>(pass.source(stream)) +
                           next.offset(arguments, step));
          }
        }
      }
      if constexpr (fused) settle(walk, slab, member, own_partials);
      __syncthreads();
      pass.begin_apply();
      apply(walk, next, member);
      pass.end_apply(walk.width, member);
      slab += teams;
      if (!Config::takes_turns || slab >= arguments.slabs) return;
      walk = next;
      __syncthreads();
    }
  }

 public:
  using Arguments = typename Pass::Arguments;
  __device__ static void run(const Arguments& arguments) { Sweep(arguments).take_slabs(); }
};
