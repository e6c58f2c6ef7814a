// Copies a block of a matmul's operand into the order in which tiles read it.
//
// An operand's element (i, k) is at outer(i) + depth(k), which covers transposes and the windows of a
// convolution alike.
#pragma once
#include "tile.h"

namespace nnf {

constexpr int PREFETCH_ROWS = 6;  // how far ahead packing looks: hardware does not prefetch across pages

struct Axis {
  Word stride;               // between the positions of one tile, or IRREGULAR
  Closure<i64, u64> offset;  // null if the stride holds throughout

  INLINE i64 operator()(i64 position) const { return offset ? offset(position) : position * stride; }
};

template <class T> struct Operand {
  const T* data;
  Axis outer, depth;
};

struct Range {
  i64 start, end;
  INLINE i64 size() const { return end - start; }
};

// Adds the cache lines of a block of an operand that is laid out as `x`, at `data`.
template <class T>
NOINLINE void want(Wanted& wanted, const Operand<T> x, const T* data, Range outers, Range depths) {
  if (x.outer.stride == 1) {
    data += x.outer(outers.start);
    for (i64 k = depths.start; k < depths.end; k++) wanted.add(data + x.depth(k), outers.size());
  } else if (x.depth.stride == 1) {
    for (i64 i = outers.start; i < outers.end; i++) wanted.add(data + x.outer(i) + depths.start, depths.size());
  } else {
    constexpr i64 PER_LINE = CACHE_LINE / sizeof(T);
    const i64 lines = (depths.size() + PER_LINE - 1) / PER_LINE;
    i64* const offsets = (i64*)__builtin_alloca(sizeof(i64) * lines);
    for (i64 line = 0; line < lines; line++) offsets[line] = x.depth(depths.start + line * PER_LINE);
    for (i64 i = outers.start; i < outers.end; i++) wanted.add_each(data + x.outer(i), offsets, lines);
  }
}

// Copies x(i, k) to panels, each of which holds `width` adjacent values of i and has room for `room` of k.
// The terms of one step in depth lie side by side. If a last term lacks an element, that is zero.
// A packer with the template argument WIDTH takes no other.
template <class T>
using Packer = void(const Operand<T>& x, Range outers, Range depths, T* panels, i64 room, i64 width);

// A vector of terms, from the vectors row(0) and perhaps row(1), of an operand that has `left` more depths.
template <class T, class F> INLINE auto as_terms(F row, i64 left) {
  if constexpr (PER_TERM<T> == 1) return row(0);
  else return convert<u32>(row(0)) | (left > 1 ? convert<u32>(row(1)) << 16 : decltype(convert<u32>(row(1))){});
}

// A packer for an operand in which each vector of i is one load.
template <class T, int L, int WIDTH>
void pack_by_vectors(const Operand<T>& x, Range outers, Range depths, T* panels, i64 room, i64) {
  const i64 columns = outers.size(), whole = columns - columns % WIDTH;
  i64* const offsets = (i64*)__builtin_alloca(sizeof(i64) * (columns / L + 1));
  for (i64 j = 0; j < columns; j += L) offsets[j / L] = x.outer(outers.start + j);
  const T* coming[PREFETCH_ROWS];  // a ring, so that each row is looked up once
  for (int r = 0; r < PREFETCH_ROWS; r++) coming[r] = x.data + x.depth(depths.start + r);
  constexpr int N = PER_TERM<T>;
  for (i64 k = depths.start, turn = 0; k < depths.end; k += N, panels += N * WIDTH) {
    const T *rows[N], *ahead[N];
    UNROLL for (int r = 0; r < N; r++) {
      rows[r] = coming[turn];
      coming[turn] = ahead[r] = x.data + x.depth(k + r + PREFETCH_ROWS);
      turn = turn + 1 < PREFETCH_ROWS ? turn + 1 : 0;
    }
    const i64* offset = offsets;
    T* out = panels;
    const auto copy = [&](int v, int n) INLINE_LAMBDA {
      const i64 at = *offset++;
      if (v * sizeof(T) % CACHE_LINE == 0)
        UNROLL for (int r = 0; r < N; r++) __builtin_prefetch(ahead[r] + at);
      const auto row = [&](int r) INLINE_LAMBDA { return load<L>(rows[r] + at, n); };
      store((Term<T>*)out + v, as_terms<T>(row, depths.end - k));
    };
    for (i64 j = 0; j < whole; j += WIDTH, out += WIDTH * room)
      UNROLL for (int v = 0; v < WIDTH; v += L) copy(v, L);
    for (int v = 0; whole + v < columns; v += L) copy(v, least(L, columns - whole - v));
  }
}

// Copies a square of `rows` by `count` elements, transposed. Missing rows are zero.
// Adjacent elements that make up a Unit stay together, and `width` counts those.
template <class T, int L, class Unit = T>
NOINLINE void pack_square(const T* data, vec<i32, L> outers, int rows, int count, T* out, i64 width) {
  vec<Unit, L> square[L];
  UNROLL for (int l = 0; l < L; l++)
    square[l] = bits<vec<Unit, L>>(load<L * sizeof(Unit) / sizeof(T)>(data + outers[l], l < rows ? count : 0));
  transpose(square);
  UNROLL for (int k = 0; k < L; k++) store((Unit*)out + k * width, square[k]);
}

// As `pack_square` on terms, for as many whole squares as `count` depths hold.
template <class T, int L>
NOINLINE void pack_squares(const T* data, vec<i32, L> outers, int count, T* out, i64 width) {
  const T* rows[L];
  UNROLL for (int l = 0; l < L; l++) rows[l] = data + outers[l];
  Term<T>* terms = (Term<T>*)out;
  for (i64 k = 0; k + L * PER_TERM<T> <= count; k += L * PER_TERM<T>) {
    vec<Term<T>, L> square[L];
    UNROLL for (int l = 0; l < L; l++) square[l] = load<L>((const Term<T>*)(rows[l] + k));
    transpose(square);
    UNROLL for (int l = 0; l < L; l++, terms = opaque(terms + width)) store(terms, square[l]);
  }
}

// Calls copy(offsets, n, out) for each n values of i that make one vector in the panels.
template <int L, class T, class F>
INLINE void for_each_vector(const Operand<T>& x, Range outers, T* panels, i64 room, i64 width, F copy) {
  for (i64 j = 0, within = 0; j < outers.size(); j += L, within += L) {
    if (within == width) panels += width * room, within = 0;
    const int n = least(L, outers.size() - j);
    const auto offsets = build<L>(n, [&](int l) { return i32(x.outer(outers.start + j + l)); });
    copy(offsets, n, panels + within * PER_TERM<T>);
  }
}

// A packer for an operand in which each vector of k is one load.
template <class T, int L>
void pack_by_transposing(const Operand<T>& x, Range outers, Range depths, T* panels, i64 room, i64 width) {
  constexpr int SIDE = L * PER_TERM<T>;  // the depths of a square
  const int count = depths.size();
  for_each_vector<L>(x, outers, panels, room, width, [&](vec<i32, L> offsets, int n, T* out) INLINE_LAMBDA {
    int k = 0;
    if (x.depth.stride == 1 && n == L) {
      pack_squares<T, L>(x.data + depths.start, offsets, count, out, width);
      k = count - count % SIDE;
    }
    for (; k < count; k += SIDE) {
      const T* square = x.data + x.depth(depths.start + k);
      pack_square<T, L, Term<T>>(square, offsets, n, least(SIDE, count - k), out + k * width, width);
    }
  });
}

// A packer for any operand.
template <class T, int L>
void pack_by_gathering(const Operand<T>& x, Range outers, Range depths, T* panels, i64 room, i64 width) {
  for_each_vector<L>(x, outers, panels, room, width, [&](vec<i32, L> offsets, int n, T* out) INLINE_LAMBDA {
    for (i64 k = depths.start; k < depths.end; k += PER_TERM<T>, out += PER_TERM<T> * width) {
      const auto row = [&](int r) INLINE_LAMBDA { return gather<L>(x.data + x.depth(k + r), offsets, n); };
      store((Term<T>*)out, as_terms<T>(row, depths.end - k));
    }
  });
}

// A packer for panels no wider than a tile is tall, of an operand in which adjacent i are adjacent in memory.
template <class T, int WIDTH, bool PREFETCH>
void pack_strips(const Operand<T>& x, Range outers, Range depths, T* panels, i64 room, i64) {
  // A copy of a power of two is one load and one store. The next depth overwrites what was too much.
  constexpr int WIDE = WIDTH <= 2 ? WIDTH : WIDTH <= 4 ? 4 : 8;
  const i64 rows = outers.size();
  for (i64 k = depths.start; k < depths.end; k++, panels += WIDTH) {
    const T* row = x.data + x.depth(k) + outers.start;
    if constexpr (PREFETCH) {
      const T* ahead = x.data + x.depth(k + PREFETCH_ROWS) + outers.start;
      for (i64 i = 0; i < rows; i += CACHE_LINE / sizeof(T)) __builtin_prefetch(ahead + i);
    }
    T* out = panels;
    i64 i = 0;
    for (; i + WIDE <= rows; i += WIDTH, out += WIDTH * room) store(out, load<WIDE>(row + i));
    for (; i + WIDTH <= rows; i += WIDTH, out += WIDTH * room) __builtin_memcpy(out, row + i, WIDTH * sizeof(T));
    UNROLL for (int r = 0; r < WIDTH - 1; r++)
      if (i + r < rows) out[r] = row[i + r];
  }
}

}  // namespace nnf
