// Copies and products of small strided matrices, for a kernel that works in its thread's scratch memory.
#pragma once
#include "tile.h"

namespace nnf {

template <class T> struct Matrix {
  T* data;
  i64 row, column;  // strides

  INLINE Matrix from(i64 i, i64 j = 0) const { return {data + i * row + j * column, row, column}; }
  INLINE Matrix transposed() const { return {data, column, row}; }
};

// Vectors have L lanes, and tiles ROWS rows. A matrix that is written to has adjacent columns.
template <class T, int L, int ROWS> class Algebra {
  static constexpr int STEPS_FOR_A_LINE = 8;  // of a tile that is one vector wide, for each line that it prefetches
  Wanted wanted;

  NOINLINE static void transpose_square(const T* from, i64 from_row, T* to, i64 to_row) {
    vec<T, L> rows[L];
    UNROLL for (int i = 0; i < L; i++) rows[i] = load<L>(from + i * from_row);
    transpose(rows);
    UNROLL for (int i = 0; i < L; i++) store(to + i * to_row, rows[i]);
  }

  NOINLINE static void copy_by_rows(const Matrix<T>& from, const Matrix<T>& to, i64 rows, i64 columns, bool adds) {
    const i64 whole = from.column == 1 ? columns / L * L : 0, step = from.column, next = from.row, to_next = to.row;
    const T* source = from.data;
    for (T* target = to.data; rows > 0; rows--, source += next, target += to_next) {
      for (i64 j = 0; j < whole; j += L)
        store(target + j, adds ? load<L>(target + j) + load<L>(source + j) : load<L>(source + j));
      if (const int rest = columns - whole; rest && step == 1 && sizeof(vec<T, L>) == 64) {  // masks are quick
        const vec<T, L> x = load<L>(source + whole, rest);
        store(target + whole, adds ? load<L>(target + whole, rest) + x : x, rest);
      } else {
        for (i64 j = whole; j < columns; j++) target[j] = adds ? target[j] + source[j * step] : source[j * step];
      }
    }
  }

 public:
  NOINLINE static void clear(const Matrix<T>& to, i64 rows, i64 columns) {
    for (i64 i = 0; i < rows; i++) __builtin_memset(to.data + i * to.row, 0, columns * sizeof(T));
  }

  // With `adds`, it adds to what is there.
  NOINLINE static void copy(const Matrix<T>& from, const Matrix<T>& to, i64 rows, i64 columns, bool adds = false) {
    if (from.column == 1 || from.row != 1) return copy_by_rows(from, to, rows, columns, adds);
    alignas(vec<T, L>) T square[L * L];
    for (i64 i = 0; i < rows; i += L)
      for (i64 j = 0; j < columns; j += L) {
        const i64 height = least(L, rows - i), length = least(L, columns - j);
        const Matrix<T> source = from.from(i, j), target = to.from(i, j);
        if (height == L && length == L && !adds) {
          transpose_square(source.data, source.column, target.data, target.row);
        } else {
          copy_by_rows(source.transposed(), {square, L, 1}, length, height, false);
          transpose_square(square, L, square, L);
          copy_by_rows({square, L, 1}, target, height, length, adds);
        }
      }
  }

  // Has the products that follow prefetch this matrix.
  NOINLINE void expect(const Matrix<T>& x, int rows, int columns) {
    if (x.column == 1)
      for (int i = 0; i < rows && wanted.count < Wanted::MOST; i++) wanted.add(x.from(i).data, columns);
  }

  // out = a b, or out += a b. It goes on to whole tiles and whole vectors, for which all three must have room.
  NOINLINE void multiply(const Matrix<T>& a, const Matrix<T>& b, const Matrix<T>& out, int rows, int columns,
                         int depth, bool adds) {
    Tile<T> tile;
    for (int i = 0; i < ROWS; i++) tile.rows[i] = i * a.row;
    tile.a_step = a.column, tile.b_step = b.row, tile.b_next = 2 * L, tile.out_row = out.row;
    tile.count = depth, tile.accumulate = adds;
    const int vectors = (columns + L - 1) / L, in_pairs = vectors / 2 * 2 * L;
    for (int i = 0; i < rows; i += ROWS) {
      const int enough = least(wanted.count, wanted.asked + vectors * depth / STEPS_FOR_A_LINE);
      while (wanted.asked < enough) __builtin_prefetch(wanted.lines[wanted.asked++], 0, SECOND_LEVEL);
      tile.a = a.from(i).data, tile.b = b.data, tile.out = out.from(i).data, tile.across = vectors / 2;
      outer_products<T, L, ROWS, 2 * L, GIVEN, GIVEN, 1, true>(tile, wanted);
      tile.b += in_pairs, tile.out += in_pairs, tile.across = vectors % 2;
      if (tile.across) outer_products<T, L, ROWS, L, GIVEN, GIVEN, 1, true>(tile, wanted);
    }
  }
};

}  // namespace nnf
