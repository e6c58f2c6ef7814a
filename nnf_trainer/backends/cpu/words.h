// A step's data: its sizes, constants and buffers, and which functions it calls. Code is the same for many steps.
//
// words.py lays that data out as lists of words. A struct that is read from such a list has only words in it.
#pragma once
#include "vector.h"

// Marks a generated function. It is already in vectors, with its invariants outside its loops, so most of GCC's
// passes would find nothing in it. Without them it compiles in half the time. The headers' functions need them.
// Those that are added back clear the upper halves of registers, find memsets and tidy loops.
// Before AVX2 and on ARM, square roots rely on the vectorizer.
#if defined(__OPTIMIZE__) && defined(__AVX2__) && !defined(__clang__)
#define FEW_PASSES                                                                                             \
  __attribute__((optimize("O1", "expensive-optimizations", "tree-loop-distribute-patterns", "gcse",            \
                          "peephole2", "align-loops", "strict-aliasing", "no-tree-pta", "no-thread-jumps",     \
                          "no-tree-dominator-opts", "no-tree-reassoc", "no-tree-bit-ccp", "no-tree-sink",      \
                          "no-tree-slsr", "no-dse", "no-tree-copy-prop", "no-ipa-modref")))
#else
#define FEW_PASSES
#endif

namespace nnf {

using Word = i64;
using Table = void* const*;  // of the step's memory, as source.py describes it

// The address of a function or of another list, or null.
template <class T> struct Pointer {
  Word address;

  INLINE operator T*() const { return (T*)address; }
  INLINE T* operator->() const { return (T*)address; }
};

// A list that holds a function and then the data that it captures, or null.
template <class Result, class... Arguments> struct Closure {
  Pointer<const Word> words;

  INLINE explicit operator bool() const { return words.address; }
  INLINE Result operator()(Arguments... x) const {
    return ((Result(*)(const Word* data, Arguments...))*words)(words + 1, x...);
  }
};

// A list that holds a count, and then so many items of one word each.
template <class T> struct Sequence {
  Pointer<const Word> words;

  INLINE const T* begin() const { return (const T*)(words + 1); }
  INLINE const T* end() const { return begin() + *words; }
};

// A buffer's place is a slot of the table, above an offset in bytes.
constexpr int OFFSET_BITS = 40;
INLINE void* buffer(Table table, Word place) {
  return (char*)table[place >> OFFSET_BITS] + (place & ((1ll << OFFSET_BITS) - 1));
}

// A word holds any floating-point number as a double.
INLINE f64 real(Word word) { return __builtin_bit_cast(f64, word); }

// How much of a loop must run, as known only at run time: `count` of its `size` equal parts.
struct Share {
  i64 count, size;

  INLINE static Share of(i64 count, i64 start, i64 size) {
    return {count < start ? 0 : least(count, start + size) - start, size};
  }

  // Where a position in the whole loop falls in that share. Threads so divide the share as they would the whole.
  // Unless the share is all, the result is a multiple of `unit`, or else the loop's `extent`.
  INLINE i64 scaled(i64 position, i64 unit, i64 extent) const {
    return count == size ? position : least((position * count + size * unit - 1) / (size * unit) * unit, extent);
  }
};

// Computes one part of a kernel, in iteration `t` of its loop.
// `first` tells it that the thread's scratch memory holds nothing from an earlier part.
using Kernel = Closure<void, Table, i64 /* t */, int /* part */, bool /* first */, void* /* scratch */>;

}  // namespace nnf
