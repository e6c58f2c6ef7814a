// The data of an attention kernel, and where one of its tasks finds its operands. attention.py says what they mean.
#pragma once
#include "matrices.h"

namespace nnf::attention {

constexpr int BLOCK = 32;  // queries, one for each bit of a word of a mask
constexpr int UNIT = 16;   // a multiple of every vector and tile, to which scratch matrices are padded

// A matrix for each task. An operand that is absent has no `strides`.
struct Operand {
  Word place, offset, row, column;
  Pointer<const Word> strides;  // along each of `Problem::axes`

  INLINE explicit operator bool() const { return strides.address; }
};

struct Problem {
  Word queries, keys, depth, width;  // `depth` is the length of a key, and `width` that of a value
  Word scale, causal, threshold, gain;
  Word rank;
  Pointer<const Word> axes;    // the extents over which tasks range, the fastest first. The last counts stripes
  Word sharing;                // how many tasks in a row add to one matrix of the bias's gradient
  Word prefetches;             // whether the operands outgrow the cache
  Pointer<const Word> bounds;  // the first task of each part, and the end of the last
  Operand q, k, v, g, bias, visible, counted, kept, live, counters, first_key, second_key;
  Operand q_slots, k_slots, v_slots, g_slots;
  Operand y, of_q, of_k, of_v, of_bias;
};

// A row of `columns` elements for each token. With `slots`, those say which row, or -1 for none.
template <class T> struct Tokens {
  Matrix<T> rows;
  Matrix<i32> slots;
  int columns;
};

// The operands of one task. The task after the last is the first.
class Operands {
  const Problem& problem;
  const Table table;
  Word* const position;  // along `problem.axes`

  NOINLINE void* start_of(const Operand& operand, i64 item_bytes) const {
    i64 offset = operand.offset;
    for (int axis = 0; axis < problem.rank; axis++) offset += position[axis] * operand.strides[axis];
    return (char*)buffer(table, operand.place) + offset * item_bytes;
  }

 public:
  // `room` holds a word for each axis.
  NOINLINE Operands(const Problem& problem, Table table, u32 task, Word* room)
      : problem(problem), table(table), position(room) {
    for (int axis = 0; axis < problem.rank; task /= u32(problem.axes[axis++]))
      position[axis] = task % u32(problem.axes[axis]);
  }

  INLINE int stripe() const { return position[problem.rank - 1]; }
  INLINE int stripes() const { return problem.axes[problem.rank - 1]; }

  template <class T> INLINE Matrix<T> matrix(const Operand& operand) const {
    return {operand ? (T*)start_of(operand, sizeof(T)) : nullptr, operand.row, operand.column};
  }

  template <class T> NOINLINE Tokens<T> tokens(const Operand& rows, const Operand& slots, int columns) const {
    return {matrix<T>(rows), matrix<i32>(slots), columns};
  }
};

INLINE constexpr i64 padded(i64 size, i64 unit = UNIT) { return (size + unit - 1) / unit * unit; }

// Hands out the thread's scratch memory. attention.py adds up how much.
struct Scratch {
  char* unused;

  template <class T> INLINE T* list(i64 size) {
    T* const start = (T*)unused;
    unused += padded(size) * sizeof(T);
    return start;
  }

  template <class T> INLINE Matrix<T> matrix(i64 rows, i64 columns) {
    return {list<T>(padded(rows) * padded(columns)), padded(columns), 1};
  }
};

// Moves tokens between an operand and scratch memory, in runs of adjacent rows.
template <class T, int L, int ROWS> class Mover : public Algebra<T, L, ROWS> {
  // The first token from `i` on that has a row, or else `end`.
  INLINE static int next_with_row(const Matrix<i32>& slots, int i, int end) {
    const auto both = [](mask<L> a, mask<L> b) { return a & b; };
    while (slots.row == 1 && i + L <= end && fold(load<L>(slots.data + i), both) < 0) i += L;
    while (i < end && *slots.from(i).data < 0) i++;
    return i;
  }

 public:
  enum Move { READ, WRITE, WRITE_ZEROS, EXPECT };

  // `size` tokens from `start` on, to or from the rows of `dense`. A token with no row reads as zeros.
  NOINLINE void move(Move kind, const Tokens<T>& x, int start, int size, const Matrix<T>& dense = {}) {
    if (!x.rows.data) return;
    for (int i = start, end = start + size, n; i < end; i += n) {
      const int row = x.slots.data ? *x.slots.from(i).data : i;
      if (row < 0) {
        n = next_with_row(x.slots, i, end) - i;
        if (kind == READ) this->clear(dense.from(i - start), n, x.columns);
        continue;
      }
      n = x.slots.data ? 1 : size;
      while (i + n < end && *x.slots.from(i + n).data == row + n) n++;
      switch (kind) {
        case READ: this->copy(x.rows.from(row), dense.from(i - start), n, x.columns); break;
        case WRITE: this->copy(dense.from(i - start), x.rows.from(row), n, x.columns); break;
        case WRITE_ZEROS: this->clear(x.rows.from(row), n, x.columns); break;
        case EXPECT: this->expect(x.rows.from(row), n, x.columns);
      }
    }
  }
};

}  // namespace nnf::attention
