// How the members of a team bring their partial results together.
//
// Meeting::cluster: each leaves its partials in its shared memory, where the others read them.
// Meeting::mail: each writes them to cells in global memory, which the others poll. That is one
// trip each way, where a counter would take three. It needs a cooperative launch, so that all
// members are resident. Where a team `relays`, each group is merged by one member, who posts the
// total; otherwise every member merges every group.
#pragma once

#include "common/sweep.cuh"

enum class Meeting { none, cluster, mail };

template <class Index>
struct FusedExtents : Extents<Index> {
  Index kept;    // the batches that a thread keeps in shared memory
  Index ahead;   // the steps that it sends for, into L2, while its team meets
  float2* mail;  // [slab][group][member, or else the total]
};

// The word at which a cooperative grid meets. The driver provides it, and compiled programs find it
// through these registers. It needs no clearing: the arrivals of one grid flip its top bit.
class GridBarrier {
  unsigned before;

  __device__ static unsigned* word() {
    unsigned long long workspace;
    asm("{ .reg .b32 high, low; mov.u32 high, %%envreg1; mov.u32 low, %%envreg2;"
        "mov.b64 %0, {low, high}; }"
        : "=l"(workspace));
    return reinterpret_cast<unsigned*>(workspace) + 1;
  }

 public:
  // One thread of each block calls each of these, once.
  __device__ void arrive() {
    const unsigned share = blockIdx.x ? 1 : 0x80000000u - (gridDim.x - 1);
    asm volatile("atom.add.release.gpu.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(word()), "r"(share)
                 : "memory");
  }
  __device__ void wait() const {
    unsigned now;
    do {
      asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(now) : "l"(word()) : "memory");
    } while (!((now ^ before) & 0x80000000u));
  }
};

// A pair travels as one word, so that it is never seen half written.
__device__ inline void post(float2* cell, float2 pair) {
  asm volatile(
      "{ .reg .b64 both; mov.b64 both, {%1, %2}; st.relaxed.gpu.b64 [%0], both; }" ::"l"(cell),
      "f"(pair.x), "f"(pair.y)
      : "memory");
}

__device__ inline float2 peek(const float2* cell) {
  float2 pair;
  asm volatile("{ .reg .b64 both; ld.relaxed.gpu.b64 both, [%2]; mov.b64 {%0, %1}, both; }"
               : "=f"(pair.x), "=f"(pair.y)
               : "l"(cell)
               : "memory");
  return pair;
}

// A value that passes unchanged through the arithmetic must not pass for `unwritten`.
__device__ inline float2 written(float2 pair) {
  return {pair.x, __uint_as_float(min(__float_as_uint(pair.y), unwritten - 1))};
}

// The pair at this place in the shared memory of another block of the cluster.
__device__ inline float2 read_from_block(const float2* own, unsigned rank) {
  float2 pair;
  asm volatile(
      "{ .reg .b32 there; mapa.shared::cluster.u32 there, %2, %3;"
      "ld.shared::cluster.v2.f32 {%0, %1}, [there]; }"
      : "=f"(pair.x), "=f"(pair.y)
      : "r"(unsigned(__cvta_generic_to_shared(own))), "r"(rank)
      : "memory");
  return pair;
}

template <class Config, class Pass>
class Team {
  using Index = typename Config::Index;
  using Shape = Tile<Config>;
  using Partial = typename Pass::Partial;
  static constexpr Meeting meeting = Config::meeting;
  static constexpr int threads = Config::threads, group = Config::group;
  static constexpr int groups = Shape::width / group, bundles = group / Pass::bundle;
  // The threads that can be spared for each group.
  static constexpr int spare = at_most(32, floor_power_of_two(threads / groups));

  Pass& pass;
  const FusedExtents<Index>& extents;
  const Index member;
  GridBarrier cleared;

  __device__ static float2* of_channel() {
    __shared__ float2 pairs[groups * bundles];
    return pairs;
  }
  __device__ static float2* of_group() {
    __shared__ float2 pairs[groups];
    return pairs;
  }
  __device__ static bool is_doorman() { return threadIdx.x == threads - 1; }

  __device__ float2* cell(Index slab, int group, Index writer) const {
    return extents.mail + (slab * groups + group) * (extents.team + Config::relays) + writer;
  }

  __device__ Partial from(Index writer, float2 pair) const {
    return Partial::from(values_of<Config>(extents, writer) * group, pair);
  }

  template <int helpers>
  __device__ void conclude(int index, Partial total, int helper) {
    for (int i = helper; i < group; i += helpers) pass.enter(index * group + i, total);
    if (member == 0 && helper == 0) pass.record(pass.first_channel / group + index, total);
  }

  __device__ void share(Index slab, int index, Partial partial) {
    if constexpr (meeting == Meeting::cluster) of_group()[index] = partial.pair();
    if constexpr (meeting == Meeting::mail)
      post(cell(slab, index, member), written(partial.pair()));
  }

  __device__ void read_cluster(int count) {
    constexpr int helpers = at_most(8, spare);
    __syncwarp();
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    merge_items<threads, helpers, at_most(4, 8 / helpers)>(
        count, extents.team,
        // Seats are taken from the last block on.
        [&](int index, Index i) {
          return from(i, read_from_block(of_group() + index, extents.team - 1 - i));
        },
        [&](int index, Partial total, int helper) { conclude<helpers>(index, total, helper); });
    __syncwarp();
    asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
  }

  __device__ void read_mail(Index slab, int count) {
    constexpr int helpers = Config::readers;
    const int first = Config::relays ? member : 0, stride = Config::relays ? extents.team : 1;
    merge_items<threads, helpers, 4, true>(
        (count - first + stride - 1) / stride, extents.team,
        [&](int item, Index i) { return from(i, peek(cell(slab, first + item * stride, i))); },
        [&](int item, Partial total, int helper) {
          if constexpr (!Config::relays) {
            conclude<helpers>(item, total, helper);
          } else if (helper == 0) {
            post(cell(slab, first + item * stride, extents.team), written(total.pair()));
            pass.record(pass.first_channel / group + first + item * stride, total);
          }
        });
    if constexpr (Config::relays) {
      for (int slot = threadIdx.x; slot < count * group; slot += threads) {
        float2 total;
        do {
          total = peek(cell(slab, slot / group, extents.team));
        } while (__float_as_uint(total.y) == unwritten);
        pass.enter(slot, Partial::from(0.f, total));
      }
    }
  }

 public:
  __device__ Team(Pass& pass, Index member) : pass(pass), extents(pass.arguments), member(member) {}

  // One warp clears the cells that this block will write, for all of its slabs.
  __device__ void clear_mail(Index first_slab, Index teams) {
    if constexpr (meeting == Meeting::mail) {
      if (threadIdx.x < threads - 32) return;
      const float2 blank{__uint_as_float(unwritten), __uint_as_float(unwritten)};
#pragma unroll 1
      for (Index slab = first_slab; slab < extents.slabs; slab += teams) {
#pragma unroll 1
        for (int index = threadIdx.x % 32; index < groups; index += 32) {
          post(cell(slab, index, member), blank);
          if (Config::relays && index % extents.team == member) {
            post(cell(slab, index, extents.team), blank);
          }
        }
      }
      __syncwarp();
      if (is_doorman()) cleared.arrive();
      __syncwarp();
    }
  }

  // From the threads' partials to the totals in the Pass's table. `meanwhile` runs before any wait.
  template <class Meanwhile>
  __device__ void meet(Index slab, int width, bool first_time, Meanwhile meanwhile) {
    constexpr bool alone = meeting == Meeting::none;
    // The clearing, and the table, must come before the posting. Wider merges have a barrier.
    if constexpr (Config::planar && Config::lanes <= 32 && bundles == 1) __syncthreads();
    merge_block<Config, Pass::bundle>(
        width / Pass::bundle, [&](int own) { return pass.partial(own); },
        [&](int slot, Partial partial) {
          if constexpr (Pass::partials_outlive_kernel) {
            const Index channel = pass.first_channel + slot;
            extents.partials[channel * extents.team + member] = partial.pair();
          }
          if constexpr (bundles > 1 || alone) {
            of_channel()[slot] = partial.pair();
          } else {
            share(slab, slot, pass.contribution(slot, partial));
          }
        });
    if constexpr (bundles > 1 || alone) {
      constexpr int helpers = at_most(spare, floor_power_of_two(2 * group - 1));
      const float values = values_of<Config>(extents, member) * Pass::bundle;
      __syncthreads();
      merge_items<threads, helpers, 1>(
          width / group, bundles,
          [&](int index, int i) {
            const int slot = index * bundles + i;
            return pass.contribution(slot, Partial::from(values, of_channel()[slot]));
          },
          [&](int index, Partial partial, int helper) {
            if constexpr (alone) conclude<helpers>(index, partial, helper);
            if (helper == 0) share(slab, index, partial);
          });
    }
    if constexpr (meeting == Meeting::mail) {
      // No cell may be read before its owner has cleared it. The barrier also keeps the block's own
      // post from queueing behind its prefetches and its polling.
      if (first_time && is_doorman()) cleared.wait();
      __syncthreads();
    }
    meanwhile();
    if constexpr (meeting == Meeting::cluster) read_cluster(width / group);
    if constexpr (meeting == Meeting::mail) read_mail(slab, width / group);
    __syncthreads();
  }

  // A block's shared memory must last until the others have read it.
  __device__ void close() {
    if constexpr (meeting == Meeting::cluster) {
      __syncwarp();
      asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
    }
  }
};
