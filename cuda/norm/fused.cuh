// A normalisation in one launch: reduce, meet the team, apply. What stays on chip meanwhile crosses
// memory once.
//
// A thread takes its steps in batches, and fetches each into shared memory `stages` batches early.
// In the order of the reduction, its batches are:
//
//   pinned    each in a slot of its own
//   held      through a ring of `stages` slots, and from there into registers
//   streamed  through the ring; these are read again
//   the last  `stages`, which stay in the ring
//
// Applying goes backwards, so the second read starts with what L2 is most likely to have. The
// registers only ever fill and empty slots, so the arithmetic is one short loop for any number.
#pragma once

#include "norm/team.cuh"

// Calls body(constant) for a run-time index, so that an array can stay in registers.
template <int value>
struct Constant {
  static constexpr int index = value;
};

template <int begin, int end, class Body>
__device__ void with_constant(int index, Body body) {
  if constexpr (end - begin == 1) {
    body(Constant<begin>());
  } else if (index < (begin + end) / 2) {
    with_constant<begin, (begin + end) / 2>(index, body);
  } else {
    with_constant<(begin + end) / 2, end>(index, body);
  }
}

template <class Config, class Pass>
class Fused {
  using Index = typename Config::Index;
  using Data = Vector<typename Config::Element, Config::vector>;
  using Item = typename Pass::Item;
  using Way = Walk<Config>;
  static constexpr int unroll = Config::unroll, stages = Config::stages, held = Config::held;
  static constexpr int streams = Pass::streams, per_batch = unroll * streams;

  const typename Pass::Arguments& arguments;
  Pass pass;
  const int batches, pinned;
  uint4 registers[at_least(1, held)][per_batch];

  // The batch's vectors lie `Config::threads` apart.
  __device__ Data* slots_of(int batch) const {
    // A fetch that straddles lines of shared memory asks L2 for some sectors twice.
    alignas(128) extern __shared__ uint4 slots[];
    const int slot = batch < pinned ? batch : pinned + unsigned(batch - pinned) % stages;
    return reinterpret_cast<Data*>(slots) + slot * (per_batch * Config::threads) + threadIdx.x;
  }
  __device__ static Data& within(Data* slots, int step, int stream) {
    return slots[(step * streams + stream) * Config::threads];
  }

  __device__ static unsigned& mask_word(int batch, int step) {
    __shared__ unsigned words[stages][unroll][Config::threads];
    return words[unsigned(batch) % stages][step][threadIdx.x];
  }

  __device__ bool is_held(int batch) const { return held && unsigned(batch - pinned) < held; }
  __device__ bool is_streamed(int batch) const {
    return Config::rereads && batch >= pinned + held && batch < batches - stages;
  }

  // In assembly, or the compiler would merge the branches into one, with an array in local memory.
  template <bool parks>
  __device__ void move_registers(int batch, Data* slots) {
    if constexpr (held > 0) {
      const unsigned address = __cvta_generic_to_shared(slots);
      with_constant<0, held>(batch - pinned, [&](auto constant) {
#pragma unroll
        for (int i = 0; i < per_batch; ++i) {
          uint4& words = registers[constant.index][i];
          const unsigned at = address + i * Config::threads * sizeof(Data);
          if constexpr (parks) {
            asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4]; // %5"
                         : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                         : "r"(at), "n"(constant.index)
                         : "memory");
          } else {
            asm volatile("st.shared.v4.u32 [%4], {%0, %1, %2, %3}; // %5" ::"r"(words.x),
                         "r"(words.y), "r"(words.z), "r"(words.w), "r"(at), "n"(constant.index)
                         : "memory");
          }
        }
      });
    }
  }

  // Calls body(i, place) for each step that the thread has in the batch.
  template <class Body>
  __device__ void for_steps(const Way& walk, int batch, Body body) const {
    with_count<Config>(walk.steps - batch * unroll, [&](int count) {
#pragma unroll
      for (int i = 0; i < unroll; ++i) {
        if (i < count) body(i, walk.place(arguments, batch * unroll + i));
      }
    });
  }

  template <bool applying>
  __device__ void fetch(const Way& walk, int batch) const {
    Data* slots = slots_of(batch);
    for_steps(walk, batch, [&](int i, auto place) {
#pragma unroll
      for (int stream = 0; stream < streams; ++stream) {
        walk.place(arguments, batch * unroll + i, stream)
            .fetch(within(slots, i, stream), pass.source(stream));
      }
      if constexpr (Pass::reads_mask)
        place.fetch_byte(mask_word(batch, i), arguments.mask, arguments.elements);
      if constexpr (!applying) pass.template prefetch_rest<false>(place);
    });
  }

  __device__ bool needs_rest(int batch) const {
    return batch >= 0 && (Pass::kept_needs_rest || is_streamed(batch));
  }

  __device__ void prefetch_rest(const Way& walk, int batch) const {
    if (!needs_rest(batch)) return;
    for_steps(walk, batch, [&](int, auto place) { pass.template prefetch_rest<true>(place); });
  }

  // What is not kept comes straight into registers, one batch early.
  template <bool applying>
  __device__ void load_rest(const Way& walk, int batch, Item (&items)[unroll]) const {
    if (applying && !needs_rest(batch)) return;
    for_steps(walk, batch,
              [&](int i, auto place) { pass.template load_rest<applying>(items[i], place); });
  }

  __device__ void take(const Way& walk, int batch, const Item (&coming)[unroll],
                       Item (&items)[unroll]) const {
#pragma unroll
    for (int i = 0; i < unroll; ++i) {
      items[i] = coming[i];
      if constexpr (Pass::reads_mask) {
        items[i].bits = walk.place(arguments, batch * unroll + i).byte_in(mask_word(batch, i));
      }
#pragma unroll
      for (int stream = 0; stream < streams; ++stream) {
        items[i].data[stream] = within(slots_of(batch), i, stream);
      }
    }
  }

  __device__ void start_fetching(const Way& walk) const {
#pragma unroll 1
    for (int batch = 0; batch < stages; ++batch) {
      fetch<false>(walk, batch);
      close_batch();
    }
  }

  __device__ void reduce(const Way& walk) {
    Item coming[unroll], items[unroll];
    load_rest<false>(walk, 0, coming);
    pass.begin_reduce();
#pragma unroll 1
    for (int batch = 0; batch * unroll < walk.steps; ++batch) {
      Data* slots = slots_of(batch);
      await_fetches<stages - 1>();
      take(walk, batch, coming, items);
      load_rest<false>(walk, batch + 1, coming);
      with_count<Config>(walk.steps - batch * unroll, [&](int count) {
        pass.accumulate(
            items, count, [&](int i) { return walk.place(arguments, batch * unroll + i); },
            [&](int i, Data passed) {
              if constexpr (Pass::rewrites_last_stream) within(slots, i, streams - 1) = passed;
            });
      });
      if (is_held(batch)) move_registers<true>(batch, slots);
      fetch<false>(walk, batch + stages);
      close_batch();
    }
  }

  template <bool reduced>
  __device__ void apply_batch(const Way& walk, int batch, const Item (&items)[unroll]) {
    with_count<Config>(walk.steps - batch * unroll, [&](int count) {
#pragma unroll
      for (int i = 0; i < unroll; ++i) {
        const auto place = walk.place(arguments, batch * unroll + i);
        pass.template apply<reduced>(items[i], place, i < count);
      }
    });
  }

  // Every thread of the block takes as many batches, because a Pass may shuffle.
  __device__ void apply(const Way& walk) {
    Item coming[unroll], items[unroll];
    load_rest<true>(walk, batches - 1, coming);
    pass.begin_apply();
#pragma unroll 1
    for (int batch = batches - 1; batch >= 0; --batch) {
      Data* slots = slots_of(batch);
      if constexpr (Config::rereads) await_fetches<stages - 1>();
      take(walk, batch, coming, items);
      load_rest<true>(walk, batch - 1, coming);
      if (Pass::rewrites_last_stream && is_streamed(batch)) {
        apply_batch<false>(walk, batch, items);
      } else {
        apply_batch<true>(walk, batch, items);
      }
      if (is_held(batch - stages)) move_registers<false>(batch - stages, slots);
      if (is_streamed(batch - stages)) fetch<true>(walk, batch - stages);
      if constexpr (Config::rereads) close_batch();
      prefetch_rest(walk, batch - stages);
    }
  }

  // Memory would otherwise idle while the team meets.
  __device__ void look_ahead(const Way& walk, Index next_slab, Index member) const {
#pragma unroll 1
    for (int batch = batches - 1; batch >= batches - stages; --batch) prefetch_rest(walk, batch);
    if constexpr (Config::takes_turns) {
      const Way next(arguments, next_slab, member);
#pragma unroll 1
      for (int step = 0; step < min(int(arguments.ahead), next.steps); ++step) {
#pragma unroll
        for (int stream = 0; stream < streams; ++stream) {
          next.place(arguments, step, stream).prefetch(pass.source(stream));
        }
      }
    }
  }

  __device__ Fused(const typename Pass::Arguments& arguments, Index member)
      : arguments(arguments),
        pass{arguments},
        batches(batches_of<Config>(arguments, member)),
        pinned(max(int(arguments.kept) - stages, 0)) {}

  __device__ void take_slabs(Index first_slab, Index teams, Index member) {
    __shared__ typename Pass::Table table;
    pass.table = &table;
    Team<Config, Pass> team(pass, member);
    for (Index slab = first_slab;; slab += teams) {
      const Way walk(arguments, slab, member);
      // These few loads would be slow behind the fetches.
      const Description<Config, Pass> description(pass, walk);
      start_fetching(walk);
      if (slab == first_slab) team.clear_mail(first_slab, teams);
      const auto describe = [&] {
        if (slab != first_slab) __syncthreads();
        description.enter(pass, walk, member == 0);
      };
      pass.first_channel = walk.first_channel;
      if constexpr (Pass::reduces_by_table) describe();
      reduce(walk);
      if constexpr (!Pass::reduces_by_table) describe();
      team.meet(slab, walk.width, slab == first_slab,
                [&] { look_ahead(walk, slab + teams, member); });
      apply(walk);
      pass.end_apply(walk.width, member);
      if (!Config::takes_turns || slab + teams >= arguments.slabs) break;
    }
    team.close();
  }

 public:
  __device__ static void run(const typename Pass::Arguments& arguments) {
    const Index team = Config::meeting == Meeting::none ? 1 : arguments.team;
    const Index teams = gridDim.x / team;
    const bool interleaved = !Config::planar && Config::meeting == Meeting::mail;
    const Seat<Config> seat(team, interleaved ? teams : 1);
    Fused(arguments, seat.member).take_slabs(seat.slab, teams, seat.member);
  }
};
