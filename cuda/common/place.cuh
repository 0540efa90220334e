// Where a thread's vector lies in the tensors of a sweep, which all have one layout.
#pragma once

#include "common/vector.cuh"

// An aligned vector, counted from the start of the tensor.
template <class Data, class Offset>
struct WholePlace {
  using Element = typename Data::Element;
  static constexpr int size = Data::length, per_byte = 8 / size;
  Offset vector;

  __device__ static constexpr bool has(int) { return true; }
  __device__ static constexpr int count() { return size; }

  template <bool last_use, class T>
  __device__ Vector<T, size> load(const T* tensor) const {
    return Vector<T, size>::template load<last_use>(tensor, vector);
  }
  template <bool streaming, class T>
  __device__ void store(Vector<T, size> data, T* tensor) const {
    data.template store<streaming>(tensor, vector);
  }
  __device__ void fetch(Data& slot, const Element* tensor) const { slot.fetch(tensor, vector); }
  __device__ void prefetch(const Element* tensor) const {
    prefetch_to_l2(reinterpret_cast<const Data*>(tensor) + vector);
  }

  // A mask has one bit for each element. The vector's bits begin at `first_bit` of its `byte`.
  __device__ Offset byte() const { return vector >> log2_of(per_byte); }
  __device__ int first_bit() const { return (vector & per_byte - 1) * size; }

  // The whole warp calls this, because a vector of four shares its byte with the next thread's.
  __device__ void write_bits(unsigned bits, unsigned char* mask, bool valid) const {
    static_assert(per_byte <= 2);
    if constexpr (per_byte == 2) bits |= __shfl_down_sync(0xffffffffu, bits, 1) << 4;
    if (valid && first_bit() == 0) mask[byte()] = bits;
  }

  // The vector's byte, by way of a word in shared memory. The mask may end inside its last word.
  __device__ void fetch_byte(unsigned& word, const unsigned char* mask, Offset elements) const {
    if ((byte() | 3) * 8 < elements) {
      reinterpret_cast<Vector<float, 1>&>(word).fetch(reinterpret_cast<const float*>(mask),
                                                      byte() >> 2);
    } else {
      word = unsigned(mask[byte()]) << (byte() & 3) * 8;
    }
  }
  __device__ unsigned byte_in(unsigned word) const { return word >> (byte() & 3) * 8; }
};

// An aligned vector of a plane that starts anywhere, so that it may have elements of another.
//
// The first positions of a plane's run are the vectors that are whole however the plane lies,
// rotated to begin on a 128-byte line. The last four, which no part divides, take the rest. So a
// part's number of values is the same in every channel. Positions between the two are empty.
template <class Data, class Offset>
struct RaggedPlace : WholePlace<Data, Offset> {
  using Whole = WholePlace<Data, Offset>;
  using typename Whole::Element;
  using Whole::size, Whole::vector;
  static constexpr unsigned all = (1u << size) - 1;
  unsigned present = all;  // one bit for each element
  bool overhangs = false;  // the end of the tensor

  __device__ RaggedPlace(Offset start, Offset position, Offset plane, Offset run, Offset elements) {
    const Offset first = start >> log2_of(size), whole = (plane >> log2_of(size)) - 1;
    const Offset rotated = position + (~first & 7);
    vector = first + 1 + (rotated < whole ? rotated : rotated - whole);
    if (position < whole) return;
    const Offset edge = position - (run - 4);
    vector = edge == 0 || edge == 1 ? first + 1 + whole + edge : first;
    const Offset begin = max(start - vector * size, Offset(0));
    const Offset end = min(start + plane - vector * size, Offset(size));
    present = edge >= 0 && edge < 3 && end > 0 ? all >> size - end >> begin << begin : 0;
    if (!present) vector = first;
    overhangs = (vector + 1) * size > elements;
  }

  __device__ bool has(int element) const { return present >> element & 1; }
  __device__ int count() const { return __popc(present); }

  template <bool last_use, class T>
  __device__ Vector<T, size> load(const T* tensor) const {
    if (!overhangs) return Whole::template load<last_use>(tensor);
    float values[size];
#pragma unroll
    for (int i = 0; i < size; ++i) values[i] = has(i) ? widen(tensor[vector * size + i]) : 0.f;
    return Vector<T, size>::pack(values);
  }
  template <bool streaming, class T>
  __device__ void store(Vector<T, size> data, T* tensor) const {
    if (present == all) return Whole::template store<streaming>(data, tensor);
#pragma unroll
    for (int i = 0; i < size; ++i) {
      if (has(i)) tensor[vector * size + i] = reinterpret_cast<const T*>(&data)[i];
    }
  }
  __device__ void fetch(Data& slot, const Element* tensor) const {
    if (!overhangs) return Whole::fetch(slot, tensor);
    slot = load<false>(tensor);
  }
};
