// Where a thread's vector lies in the tensors of a normalisation, which all have one layout.
#pragma once

#include "vector.cuh"

// Starts to copy the aligned word that has this byte, but nothing past the end of the `bytes`.
template <class Offset>
__device__ void fetch_word(unsigned& word, const unsigned char* base, Offset byte, Offset bytes) {
  const Offset first = byte & ~Offset(3);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(
                   unsigned(__cvta_generic_to_shared(&word))),
               "l"(base + first), "r"(unsigned(min(bytes - first, Offset(4))))
               : "memory");
}

// An aligned vector, counted from the start of the tensor.
template <class Data, class Offset>
struct WholePlace {
  using Element = typename Data::Element;
  static constexpr int per_byte = 8 / Data::length;
  Offset vector;

  __device__ static constexpr bool has(int) { return true; }
  __device__ static constexpr int count() { return Data::length; }

  template <bool last_use>
  __device__ Data load(const Element* tensor) const {
    return Data::template load<last_use>(tensor, vector);
  }
  template <bool streaming>
  __device__ void store(Data data, Element* tensor) const {
    data.template store<streaming>(tensor, vector);
  }
  __device__ void fetch(Data& slot, const Element* tensor) const { slot.fetch(tensor, vector); }
  __device__ void prefetch(const Element* tensor) const {
    prefetch_to_l2(reinterpret_cast<const Data*>(tensor) + vector);
  }

  // A mask has one bit for each element. The vector's bits begin at `first_bit` of `load_bits`.
  __device__ Offset byte() const { return vector >> log2_of(per_byte); }
  __device__ unsigned load_bits(const unsigned char* mask) const { return mask[byte()]; }
  __device__ int first_bit() const { return (vector & per_byte - 1) * Data::length; }
  // The same by way of a word in shared memory.
  __device__ void fetch_bits(unsigned& word, const unsigned char* mask, Offset bytes) const {
    fetch_word(word, mask, byte(), bytes);
  }
  __device__ unsigned bits_in(unsigned word) const { return word >> (byte() & 3) * 8; }
};

// A vector of a plane that starts anywhere. The plane is rotated to begin at its first aligned
// element, so all but its last two vectors are whole. Those wrap round to the elements before
// that one, and move one element at a time.
template <class Data, class Offset>
struct RaggedPlace {
  using Element = typename Data::Element;
  static constexpr int size = Data::length;
  Offset first, plane;
  int unwrapped, present;

  __device__ RaggedPlace(Offset start, Offset plane, Offset vector) : plane(plane) {
    const Offset head = -start & size - 1, rest = plane - vector * size;
    first = start + head + vector * size;
    unwrapped = min(rest - head, Offset(size));
    present = min(rest, Offset(size));
  }

  __device__ bool has(int element) const { return element < present; }
  __device__ int count() const { return present; }
  __device__ bool is_whole() const { return unwrapped == size; }
  __device__ Offset at(int element) const {
    return first + element - (element < unwrapped ? 0 : plane);
  }

  __device__ Data gather(const Element* tensor) const {
    float values[size];
#pragma unroll
    for (int i = 0; i < size; ++i) values[i] = has(i) ? widen(tensor[at(i)]) : 0.f;
    return Data::pack(values);
  }
  template <bool last_use>
  __device__ Data load(const Element* tensor) const {
    return is_whole() ? Data::template load<last_use>(tensor + first, 0) : gather(tensor);
  }
  template <bool streaming>
  __device__ void store(Data data, Element* tensor) const {
    if (is_whole()) return data.template store<streaming>(tensor + first, 0);
#pragma unroll
    for (int i = 0; i < size; ++i) {
      if (has(i)) tensor[at(i)] = narrow<Element>(data[i]);
    }
  }
  __device__ void fetch(Data& slot, const Element* tensor) const {
    if (is_whole()) return slot.fetch(tensor + first, 0);
    slot = gather(tensor);
  }
  __device__ void prefetch(const Element* tensor) const { prefetch_to_l2(tensor + at(0)); }

  __device__ unsigned load_bits(const unsigned char* mask) const {
    if (is_whole()) return mask[first >> 3];
    unsigned bits = 0;
#pragma unroll
    for (int i = 0; i < size; ++i) {
      if (has(i)) bits |= (mask[at(i) >> 3] >> (at(i) & 7) & 1) << i;
    }
    return bits << first_bit();
  }
  __device__ int first_bit() const { return first & 7; }
  __device__ void fetch_bits(unsigned& word, const unsigned char* mask, Offset bytes) const {
    if (is_whole()) return fetch_word(word, mask, first >> 3, bytes);
    word = load_bits(mask);
  }
  __device__ unsigned bits_in(unsigned word) const {
    return is_whole() ? word >> (first & 24) : word;
  }
};
