// Element types, and memory accesses of up to 16 bytes.
#pragma once

struct float16 {
  unsigned short bits;
};
struct bfloat16 {
  unsigned short bits;
};

template <class A, class B>
constexpr bool same_type = false;
template <class A>
constexpr bool same_type<A, A> = true;

constexpr int log2_of(int n) { return n < 2 ? 0 : 1 + log2_of(n / 2); }

// Calls visit(i) for each i below `count`, as a constant.
template <int count, class Visit>
__device__ void unrolled(Visit visit) {
#pragma unroll
  for (int i = 0; i < count; ++i) visit(i);
}

// Only for their types.
int as_signed(unsigned);
long long as_signed(unsigned long long);

// Entry points fill their arguments with this. Only pairs of floats may change type on the way.
template <class Member, class Value>
__device__ void assign(Member& member, Value value) {
  constexpr bool pairs = same_type<Member, float2*> || same_type<Member, const float2*>;
  if constexpr (pairs && same_type<Value, float*>) {
    member = reinterpret_cast<float2*>(value);
  } else {
    member = value;
  }
}

__device__ inline float widen(float value) { return value; }
__device__ inline float widen(bfloat16 value) {
  return __uint_as_float(unsigned(value.bits) << 16);
}
__device__ inline float widen(float16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}

// Rounds two values to a 16-bit type, in one instruction.
template <class T>
__device__ unsigned narrow_pair(float low, float high) {
  unsigned word;
  if constexpr (same_type<T, float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <class T>
__device__ T narrow(float value) {
  if constexpr (same_type<T, float>) {
    return value;
  } else {
    return T{static_cast<unsigned short>(narrow_pair<T>(value, 0.f))};
  }
}

template <int bytes>
struct Words;
template <>
struct Words<2> {
  using Type = unsigned short;
};
template <>
struct Words<4> {
  using Type = unsigned;
};
template <>
struct Words<8> {
  using Type = uint2;
};
template <>
struct Words<16> {
  using Type = uint4;
};

// `size` neighbouring elements that travel as one access, and stay packed in registers.
template <class T, int size>
struct Vector {
  using Element = T;
  using Raw = typename Words<sizeof(T) * size>::Type;
  static constexpr int length = size;
  Raw raw;

  // `last_use` lets L2 drop the line first, in favour of data that will be read again. __ldg is of
  // no use here: the compiler may move it above `await_previous_launch`.
  template <bool last_use, class Index>
  __device__ static Vector load(const T* base, Index vector) {
    const Raw* address = reinterpret_cast<const Raw*>(base) + vector;
    return {last_use ? __ldcs(address) : *address};
  }

  template <bool streaming, class Index>
  __device__ void store(T* base, Index vector) const {
    Raw* address = reinterpret_cast<Raw*>(base) + vector;
    if constexpr (streaming) {
      __stcs(address, raw);
    } else {
      *address = raw;
    }
  }

  // Starts a copy into this vector, which lies in shared memory. See `await_fetches`.
  template <class Index>
  __device__ void fetch(const T* base, Index vector) {
    const Raw* source = reinterpret_cast<const Raw*>(base) + vector;
    const unsigned target = __cvta_generic_to_shared(this);
    if constexpr (sizeof(Raw) == 16) {
      // With a cache hint, CUDA 13.0's ptxas makes an illegal instruction of some of these.
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source)
                   : "memory");
    } else if constexpr (sizeof(Raw) >= 4) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target), "l"(source),
                   "n"(sizeof(Raw))
                   : "memory");
    } else {
      raw = __ldcs(source);
    }
  }

  __device__ float operator[](int element) const {
    if constexpr (sizeof(Raw) == 2) {
      return widen(T{raw});
    } else {
      const unsigned word = reinterpret_cast<const unsigned*>(&raw)[element * sizeof(T) / 4];
      if constexpr (same_type<T, float>) {
        return __uint_as_float(word);
      } else if constexpr (same_type<T, bfloat16>) {
        return __uint_as_float(element % 2 ? word & 0xffff0000u : word << 16);
      } else {
        return widen(T{static_cast<unsigned short>(element % 2 ? word >> 16 : word)});
      }
    }
  }

  __device__ static Vector pack(const float (&values)[size]) {
    Vector packed;
    if constexpr (sizeof(Raw) == 2) {
      packed.raw = narrow<T>(values[0]).bits;
    } else {
      unsigned* words = reinterpret_cast<unsigned*>(&packed.raw);
#pragma unroll
      for (int word = 0; word < sizeof(Raw) / 4; ++word) {
        if constexpr (same_type<T, float>) {
          words[word] = __float_as_uint(values[word]);
        } else {
          words[word] = narrow_pair<T>(values[2 * word], values[2 * word + 1]);
        }
      }
    }
    return packed;
  }
};

// Makes one batch of this thread's fetches since the last.
__device__ inline void close_batch() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's own fetches, except perhaps those of its latest `pending` batches.
template <int pending>
__device__ void await_fetches() {
  asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// The hardware's approximation is good to about one unit in the last place. Its flushing form saves
// the instructions that would rescale subnormal numbers.
__device__ inline float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// From sm_90 on, a launch may start before the one ahead of it in the stream has ended. Every entry
// point first waits for that one.
__device__ inline void await_previous_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this, the next launch is brought onto the GPU. The entry point does
// it at once, unless the kernel `admits_late`: if all of its blocks start together, the next launch
// would wait beside it from start to end, and a profile would count that time twice.
__device__ inline void admit_next_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
