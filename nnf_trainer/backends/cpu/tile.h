// The innermost loops of a matrix product: a tile of sums that stays in registers.
//
// Only what shapes the loop is a template argument. The rest is given when it runs, so that many products share
// a few functions, and the compiler has little to do.
#pragma once
#include "words.h"

namespace nnf {

// In place of a stride:
constexpr i64 IRREGULAR = -0x7fffffffffffffff;  // there is none, and offsets must be looked up
constexpr i64 GIVEN = IRREGULAR + 1;            // it is in the Tile

constexpr u64 CACHE_LINE = 64;   // bytes
constexpr int SECOND_LEVEL = 2;  // of the caches, as __builtin_prefetch names it
constexpr int TALLEST_TILE = 8;  // rows

// What one lane multiplies and adds. A term is one element, or for bfloat16 those of two adjacent depths.
template <class T> struct Arithmetic {
  using Term = T;
  using Sum = T;
};
template <> struct Arithmetic<u16> {
  using Term = u32;
  using Sum = f32;
};
template <class T> using Term = typename Arithmetic<T>::Term;
template <class T> using Sum = typename Arithmetic<T>::Sum;
template <class T> constexpr int PER_TERM = sizeof(Term<T>) / sizeof(T);  // elements

// The terms of the first n adjacent elements, and zeros after them.
template <int L, class T> INLINE vec<Term<T>, L> load_terms(const T* p, int n) {
  return bits<vec<Term<T>, L>>(load<L * PER_TERM<T>>(p, n));
}
template <class T> INLINE Term<T> load_term(const T* p) {
  typedef Term<T> unaligned __attribute__((aligned(sizeof(T)), may_alias));
  return *(const unaligned*)p;
}

// Cache lines that will be needed soon. Tiles ask for one now and then, so that memory works while they do.
struct Wanted {
  static constexpr int MOST = 2048;
  const void* lines[MOST];
  int count = 0, asked = 0;

  // Those of `length` adjacent elements, unless the list is full.
  template <class T> INLINE void add(const T* start, i64 length) {
    const u64 end = u64(start + length);
    int n = count;
    for (u64 line = u64(start) & -CACHE_LINE; line < end && n < MOST; line += CACHE_LINE)
      lines[n++] = (const void*)line;
    count = n;
  }

  // Those of `n` scattered elements, likewise.
  template <class T> INLINE void add_each(const T* start, const i64* offsets, int n) {
    n = least(n, MOST - count);
    for (int i = 0; i < n; i++) lines[count + i] = start + offsets[i];
    count += n;
  }
};

// Where the operands and sums are, of some tiles side by side. Offsets and steps are in elements.
template <class T> struct Tile {
  const T *a, *b;
  i64 rows[TALLEST_TILE];  // the offset in `a` of each
  const i64* depths;       // the offset of each term, in the one operand whose step is IRREGULAR
  i64 a_step, b_step;      // from one term to the next
  int count;               // of terms
  int across;              // how many tiles
  i64 b_next;              // from one tile to the next
  Sum<T>* out;
  i64 out_row;
  bool accumulate;  // whether the sums are added to `out`
};

// A function that computes tiles of this size.
template <class T> struct Tiler {
  Word rows, columns;
  Pointer<void(const Tile<T>&, Wanted&)> run;
};

// For each step in depth, MR terms of `a`, each times COLUMNS adjacent terms of `b`.
// The loop takes UNROLLED steps in each turn. If that is more than one, it also prefetches.
// Unless RAGGED, the count is a multiple of that. A second loop costs GCC some moves in the first.
template <class T, int L, int MR, int COLUMNS, i64 A_STEP, i64 B_STEP, int UNROLLED, bool RAGGED>
INLINE void one_tile(const Tile<T>& tile, const T* const (&rows)[MR], const T* b, Sum<T>* out, Wanted& wanted) {
  constexpr int NV = (COLUMNS + L - 1) / L;  // vectors in a row
  const i64 a_step = A_STEP == GIVEN ? tile.a_step : A_STEP, b_step = B_STEP == GIVEN ? tile.b_step : B_STEP;
  const i64* depth = tile.depths;
  vec<Sum<T>, L> sums[MR][NV];
  UNROLL for (int i = 0; i < MR; i++)
    UNROLL for (int j = 0; j < NV; j++) sums[i][j] = vec<Sum<T>, L>{};
  i64 at = 0;
  const auto step = [&]() INLINE_LAMBDA {
    if constexpr (A_STEP == IRREGULAR) at = *depth++;
    const Term<T>* const terms = (const Term<T>*)(B_STEP == IRREGULAR ? b + *depth++ : b);
    vec<Term<T>, L> columns[NV];
    UNROLL for (int j = 0; j < COLUMNS / L; j++) columns[j] = in_register(load<L>(terms + j * L));
    if constexpr (COLUMNS % L != 0) columns[NV - 1] = in_register(load<L>(terms + (NV - 1) * L, COLUMNS % L));
    UNROLL for (int i = 0; i < MR; i++) {
      const auto factor = splat<L>(load_term(rows[i] + at));
      // The hints keep each sum in one register throughout. With none to spare, GCC would move and spill them.
      UNROLL for (int j = 0; j < NV; j++) sums[i][j] = in_register(fma(factor, columns[j], sums[i][j]));
      keep_alive(factor);
    }
    UNROLL for (int j = 0; j < NV; j++) keep_alive(columns[j]);
    if constexpr (A_STEP != IRREGULAR) at += a_step;
    if constexpr (B_STEP != IRREGULAR) b += b_step;
    if constexpr (A_STEP == GIVEN || UNROLLED == 1) at = opaque(at);
    if constexpr (B_STEP == GIVEN) b = opaque(b);
  };
  int left = tile.count;
  if (left < (RAGGED ? 1 : UNROLLED)) __builtin_unreachable();
  if constexpr (UNROLLED > 1) {
    if (tile.accumulate)
      UNROLL for (int i = 0; i < MR; i++) __builtin_prefetch(out + i * tile.out_row + COLUMNS - 1);
    const void **line = wanted.lines + wanted.asked, **const last_line = wanted.lines + wanted.count;
    for (; left >= UNROLLED; left -= UNROLLED) {
      UNROLL for (int i = 0; i < MR; i++)
        UNROLL for (int j = 0; j < NV; j++) sums[i][j] = in_register(sums[i][j]);
      if (line != last_line) __builtin_prefetch(*line++, 0, SECOND_LEVEL);
      UNROLL for (int turn = 0; turn < UNROLLED; turn++) step();
      at = opaque(at);
    }
    wanted.asked = line - wanted.lines;
  }
  if constexpr (UNROLLED == 1 || RAGGED)
    for (; left > 0; left--) step();
  const i64 out_row = tile.out_row;
  if (tile.accumulate)
    UNROLL for (int i = 0; i < MR; i++)
      UNROLL for (int j = 0; j < NV; j++) sums[i][j] += load<L>(out + i * out_row + j * L);
  UNROLL for (int i = 0; i < MR; i++)
    UNROLL for (int j = 0; j < NV; j++) store(out + i * out_row + j * L, sums[i][j]);
}

template <class T, int L, int MR, int COLUMNS, i64 A_STEP, i64 B_STEP, int UNROLLED, bool RAGGED>
void outer_products(const Tile<T>& tile, Wanted& wanted) {
  const T *rows[MR], *b = tile.b;
  UNROLL for (int i = 0; i < MR; i++) rows[i] = opaque(tile.a + tile.rows[i]);
  Sum<T>* out = tile.out;
  for (int left = tile.across; left > 0; left--, b += tile.b_next, out = opaque(out + COLUMNS))
    one_tile<T, L, MR, COLUMNS, A_STEP, B_STEP, UNROLLED, RAGGED>(tile, rows, b, out, wanted);
}

// MR by NR dot products, of rows of K adjacent elements that start A_ROW and B_ROW apart.
template <class T, int L, int MR, int NR, i64 K, i64 A_ROW, i64 B_ROW>
void dot_products(const Tile<T>& tile, Wanted&) {
  using V = vec<Sum<T>, L>;
  constexpr int STEP = L * PER_TERM<T>;
  const T *const a = tile.a, *const b = tile.b;
  V sums[MR][NR] = {};
  const auto step = [&](i64 k, int n) INLINE_LAMBDA {
    vec<Term<T>, L> rows[MR];
    UNROLL for (int i = 0; i < MR; i++) rows[i] = in_register(load_terms<L>(a + i * A_ROW + k, n));
    UNROLL for (int j = 0; j < NR; j++) {
      const auto column = in_register(load_terms<L>(b + j * B_ROW + k, n));
      UNROLL for (int i = 0; i < MR; i++) sums[i][j] = fma(rows[i], column, sums[i][j]);
    }
  };
  for (i64 k = 0; k + STEP <= K; k += STEP) step(k, STEP);
  if constexpr (K % STEP != 0) step(K - K % STEP, K % STEP);
  UNROLL for (int i = 0; i < MR; i++)
    UNROLL for (int j = 0; j < NR; j++)
      tile.out[i * tile.out_row + j] = fold(sums[i][j], [](V x, V y) { return x + y; });
}

}  // namespace nnf
