// Attention and its gradient, a block of queries at a time. attention.py says what the operands mean.
//
// A block's scores are a strip in the thread's scratch memory, with a row for each key and a lane for each query.
// So a softmax never adds across lanes, and the keys that a block cannot see are simply rows to leave out.
//
// The strip holds all of a block's keys at once, and the gradient computes it again. It needs no statistics from
// the forward pass, and uses the plain formulas, in which a query that sees one key gets a gradient of exactly zero.
#pragma once
#include "pointwise.h"
#include "tile.h"

namespace nnf::attention {

constexpr int BLOCK = 32;          // queries, one for each bit of a word of the mask
constexpr int UNIT = 16;           // a multiple of every vector and tile, to which scratch matrices are padded
constexpr int LONGEST_SPAN = 128;  // keys, so that their part of a strip stays in the first cache

template <class T> struct Matrix {
  T* data;
  i64 row, column;  // strides

  INLINE Matrix from(i64 i, i64 j = 0) const { return {data + i * row + j * column, row, column}; }
  INLINE Matrix transposed() const { return {data, column, row}; }
};

// A matrix for each task. An operand that is absent has no `strides`.
struct Operand {
  Word place, offset, row, column;
  Pointer<const Word> strides;  // along each of `Problem::axes`
};

// As attention.py writes it.
struct Problem {
  Word queries, keys, depth, width;  // `depth` is the length of a key, and `width` that of a value
  Word scale, causal, threshold, gain;
  Sequence<Word> axes;  // the extents over which tasks range, the fastest first
  Word stripes;         // the extent of the last. Stripe s of a head has every such block of queries from block s
  Word sharing;         // how many tasks in a row add to one matrix of the bias's gradient
  Pointer<const Word> bounds;  // the first task of each part, and the end of the last
  Operand q, k, v, g, bias, visible, live, counters, first_key, second_key;
  Operand y, of_q, of_k, of_v, of_bias;
};

struct Span { int start, count; };

// Moving and multiplying matrices. Tiles have ROWS rows, and a destination always has adjacent columns.
template <class T, int L, int ROWS> struct Algebra {
  using V = vec<T, L>;

  NOINLINE static void clear(Matrix<T> to, i64 rows, i64 columns) {
    for (i64 i = 0; i < rows; i++) __builtin_memset(to.data + i * to.row, 0, columns * sizeof(T));
  }

  // With `adds`, it adds to what is there.
  NOINLINE static void copy(Matrix<T> from, Matrix<T> to, i64 rows, i64 columns, bool adds = false) {
    if (from.column != 1 && from.row == 1) return copy_transposing(from, to, rows, columns, adds);
    const i64 whole = from.column == 1 ? columns / L * L : 0;
    for (i64 i = 0; i < rows; i++) {
      const T* const source = from.data + i * from.row;
      T* const target = to.data + i * to.row;
      for (i64 j = 0; j < whole; j += L)
        store(target + j, adds ? load<L>(target + j) + load<L>(source + j) : load<L>(source + j));
      for (i64 j = whole; j < columns; j++) target[j] = (adds ? target[j] : -T(0)) + source[j * from.column];
    }
  }

  NOINLINE static void transpose_square(const T* from, i64 from_row, T* to, i64 to_row) {
    V rows[L];
    UNROLL for (int i = 0; i < L; i++) rows[i] = load<L>(from + i * from_row);
    transpose(rows);
    UNROLL for (int i = 0; i < L; i++) store(to + i * to_row, rows[i]);
  }

  INLINE static void copy_transposing(Matrix<T> from, Matrix<T> to, i64 rows, i64 columns, bool adds) {
    alignas(V) T square[L * L];
    for (i64 i = 0; i < rows; i += L)
      for (i64 j = 0; j < columns; j += L) {
        const i64 height = least(L, rows - i), length = least(L, columns - j);
        const Matrix<T> source = from.from(i, j), target = to.from(i, j);
        if (height == L && length == L && !adds) {
          transpose_square(source.data, source.column, target.data, target.row);
        } else {
          copy(source.transposed(), {square, L, 1}, length, height);
          transpose_square(square, L, square, L);
          copy({square, L, 1}, target, height, length, adds);
        }
      }
  }

  // out = a b, or out += a b. It goes on to whole tiles and whole vectors, for which all three must have room.
  NOINLINE static void multiply(Matrix<T> a, Matrix<T> b, Matrix<T> out, int rows, int columns, int depth,
                                bool adds) {
    Wanted wanted;
    Tile<T> tile;
    for (int i = 0; i < ROWS; i++) tile.rows[i] = i * a.row;
    tile.a_step = a.column, tile.b_step = b.row, tile.b_next = 2 * L, tile.out_row = out.row;
    tile.count = depth, tile.accumulate = adds;
    const int vectors = (columns + L - 1) / L, in_pairs = vectors / 2 * 2 * L;
    for (int i = 0; i < rows; i += ROWS) {
      tile.a = a.from(i).data, tile.b = b.data, tile.out = out.from(i).data, tile.across = vectors / 2;
      outer_products<T, L, ROWS, 2 * L, GIVEN, GIVEN, 1, true>(tile, wanted);
      tile.b += in_pairs, tile.out += in_pairs, tile.across = vectors % 2;
      if (tile.across) outer_products<T, L, ROWS, L, GIVEN, GIVEN, 1, true>(tile, wanted);
    }
  }
};

// One stripe of one head.
template <class T, int L, int ROWS> class Task : Algebra<T, L, ROWS> {
  using V = vec<T, L>;
  using I = mask<L>;
  using Base = Algebra<T, L, ROWS>;
  using Base::clear, Base::copy, Base::multiply;
  static constexpr T INFINITE = __builtin_inf();

  const Problem& problem;
  const Table table;
  const i64 task;
  char* unused;  // where the rest of the scratch memory starts
  const int queries = problem.queries, keys = problem.keys, depth = problem.depth, width = problem.width;
  const Matrix<T> bias = locate<T>(problem.bias);
  const Matrix<u8> live = locate<u8>(problem.live);
  const Matrix<i32> visible = locate<i32>(problem.visible), counters = locate<i32>(problem.counters);

  // For each key, a bit for each query of the block that sees it, and whether any query of the head does.
  i32 *const watchers = allocate<i32>(keys), *const seen = allocate<i32>(keys);
  Span* const spans = allocate<Span>(keys);  // of the keys that the block sees, in whole tiles
  int span_count;
  int first, count;  // of the block's queries, up to the last that sees a key
  u32 active;        // a bit for each of them that sees a key

  const Matrix<T> k = allocate(keys, depth), v = allocate(keys, width);
  const Matrix<T> q = allocate(BLOCK, depth), in_lanes = allocate(depth > width ? depth : width, BLOCK);
  const Matrix<T> weights = allocate(keys, BLOCK);
  const Matrix<T> biases = allocate(bias.data ? keys : 0, BLOCK);

  static constexpr i64 padded(i64 size) { return (size + UNIT - 1) / UNIT * UNIT; }

  template <class E> INLINE E* allocate(i64 count) {
    E* const start = (E*)unused;
    unused += padded(count) * sizeof(E);
    return start;
  }

  INLINE Matrix<T> allocate(i64 rows, i64 columns) {
    return {allocate<T>(padded(rows) * padded(columns)), padded(columns), 1};
  }

  NOINLINE void* start_of(const Operand& operand, i64 item_bytes) const {
    if (!operand.strides) return nullptr;
    const Word* stride = operand.strides;
    i64 offset = operand.offset;
    u32 rest = task;
    for (const u32 extent : problem.axes) offset += rest % extent * *stride++, rest /= extent;
    return (char*)buffer(table, operand.place) + offset * item_bytes;
  }

  template <class E> INLINE Matrix<E> locate(const Operand& operand) const {
    return {(E*)start_of(operand, sizeof(E)), operand.row, operand.column};
  }

  // Fills `watchers` and `active` for the block that starts at query `start`, and adds its keys to `seen`.
  NOINLINE void look_from(int start) {
    const int size = least(BLOCK, queries - start);
    u32 asking = ~0u >> (BLOCK - size);
    if (live.data)
      for (int i = 0; i < size; i++) asking &= ~(u32(!live.from(start + i).data[0]) << i);
    I any{};
    for (int j = 0; j < keys; j += L) {
      const I key = lane_numbers<L>() + j;
      I words = key < keys & i32(asking);
      if (problem.causal) {
        const I earlier = key - start;  // how many of the block's queries come before the key
        words &= earlier <= 0 ? splat<L>(-1) : (earlier < BLOCK) & splat<L>(-1) << (earlier & (BLOCK - 1));
      }
      if (visible.data) words &= elements(visible.from(start / BLOCK, j), least(L, keys - j));
      store(watchers + j, words);
      store(seen + j, load<L>(seen + j) | words);
      any |= words;
    }
    active = fold(any, [](I a, I b) { return a | b; });
    first = start, count = active ? BLOCK - __builtin_clz(active) : 0;
  }

  // The first `n` of a row.
  NOINLINE static I elements(Matrix<i32> row, int n) {
    if (row.column == 1 && n == L) return load<L>(row.data);
    return build<L>(n, [&](int l) { return row.data[l * row.column]; });
  }

  // Covers the keys whose word is not zero.
  NOINLINE void find_spans(const i32* words) {
    int n = 0;
    for (int j = 0; j < keys; j += ROWS) {
      i32 any = 0;
      UNROLL for (int i = 0; i < ROWS; i++) any |= words[j + i];
      if (!any) continue;
      const bool continues = n && spans[n - 1].start + spans[n - 1].count == j;
      if (continues && spans[n - 1].count < LONGEST_SPAN) spans[n - 1].count += ROWS;
      else spans[n++] = {j, ROWS};
    }
    span_count = n;
  }

  template <class F> INLINE void each_span(F function) const {
    for (int n = 0; n < span_count; n++) function(spans[n].start, spans[n].count, n > 0);
  }

  template <class F> INLINE void each_key(F function) const {
    for (int n = 0; n < span_count; n++)
      for (i64 j = spans[n].start, end = j + spans[n].count; j < end; j++) function(j);
  }

  // Calls `function` for each of the stripe's blocks that sees a key. `result` has zeros for all other queries.
  template <class F> INLINE void each_block(Matrix<T> result, int columns, F function) {
    i64 heads = 1;
    for (const Word extent : problem.axes) heads *= extent;
    const int stripe = task / (heads / problem.stripes);
    for (int start = stripe * BLOCK; start < queries; start += problem.stripes * BLOCK) {
      look_from(start);
      find_spans(watchers);
      function();
      if (result.data) clear(result.from(start + count), least(BLOCK, queries - start) - count, columns);
    }
  }

  // Keys and values that no query sees may hold anything, so they become zeros.
  NOINLINE void pack_keys() {
    __builtin_memset(watchers, 0, (char*)spans - (char*)watchers);
    for (int start = 0; start < queries; start += BLOCK) look_from(start);
    find_spans(seen);
    const Matrix<T> all_k = locate<T>(problem.k), all_v = locate<T>(problem.v);
    each_span([&](int j, int n, bool) {
      copy(all_k.from(j), k.from(j), least(n, keys - j), depth);
      copy(all_v.from(j), v.from(j), least(n, keys - j), width);
    });
    each_key([&](i64 j) {
      if (!seen[j]) clear(k.from(j), 1, depth), clear(v.from(j), 1, width);
    });
  }

  // out = a x', where x is the block's rows of `source`. It leaves them in `rows`, with zeros for idle queries.
  NOINLINE void multiply_by_block(Matrix<T> a, Matrix<T> source, Matrix<T> rows, int length, Matrix<T> out) {
    const int lanes_used = (count + L - 1) / L * L;
    copy(source.from(first), rows, count, length);
    for (int i = 0; i < lanes_used; i++)
      if (!(active >> i & 1)) clear(rows.from(i), 1, length);
    copy(rows.transposed(), in_lanes, (length + L - 1) / L * L, lanes_used);
    each_span([&](int j, int n, bool) { multiply(a.from(j), in_lanes, out.from(j), n, count, length, false); });
  }

  // in_lanes = a' strip: a sum over keys, for each query.
  NOINLINE void sum_over_keys(Matrix<T> a, int length, Matrix<T> strip) {
    each_span([&](int j, int n, bool adds) {
      multiply(a.from(j).transposed(), strip.from(j), in_lanes, length, count, n, adds);
    });
  }

  // Leaves q k' in `weights`, and the bias in `biases`.
  NOINLINE void find_products(Matrix<T> all_q) {
    multiply_by_block(k, all_q, q, depth, weights);
    if (!bias.data) return;
    each_span([&](int j, int n, bool) {
      copy(bias.from(first, j).transposed(), biases.from(j), least(n, keys - j), count);
    });
  }

  // Turns the products of one vector of queries into scores, and returns what to subtract before `exp`.
  NOINLINE V find_scores(int lane) const {
    const I own_bit = splat<L>(1) << (lane_numbers<L>() + lane);
    const T scale = real(problem.scale);
    T* const scores = weights.data + lane;
    const T* const addends = bias.data ? biases.data + lane : nullptr;
    const i32* const words = watchers;
    V peak = filled<V>(-INFINITE);
    each_key([&](i64 j) INLINE_LAMBDA {
      V score = load<L>(scores + j * BLOCK) * scale;
      if (addends) score += load<L>(addends + j * BLOCK);
      score = select((own_bit & words[j]) != 0, score, filled<V>(-INFINITE));
      store(scores + j * BLOCK, score);
      peak = score > peak ? score : peak;
    });
    return peak == -INFINITE ? V{} : peak;
  }

  // The draws of `randomness.uniform`, for one vector of queries.
  struct Dropout {
    bool drops;
    I start;
    i32 first_key, second_key, threshold;

    // x where the weight of key j is kept, and `other` elsewhere.
    INLINE V where_kept(i64 j, V x, V other) const {
      if (!drops) return x;
      return select((mix(mix((start + i32(j)) ^ first_key) ^ second_key) & 0xFFFFFF) < threshold, x, other);
    }
  };

  INLINE Dropout dropout(int lane) const {
    if (!counters.data) return Dropout{};
    const I start = elements(counters.from(first + lane).transposed(), least(L, count - lane));
    return Dropout{true, start, *locate<i32>(problem.first_key).data, *locate<i32>(problem.second_key).data,
            i32(problem.threshold)};
  }

  INLINE static V reciprocal_or_zero(V x) { return x == 0 ? V{} : 1 / x; }

  // Leaves weights that are yet to be multiplied by the result.
  NOINLINE V softmax(int lane) const {
    const V peak = find_scores(lane);
    const Dropout draws = dropout(lane);
    T* const scores = weights.data + lane;
    V sum{};
    each_key([&](i64 j) INLINE_LAMBDA {
      const V power = exp(load<L>(scores + j * BLOCK) - peak);
      sum += power;
      store(scores + j * BLOCK, draws.where_kept(j, power, V{}));
    });
    return reciprocal_or_zero(sum) * T(real(problem.gain));
  }

  // `cotangents` has those of the weights after dropout, and is left with those of q k'.
  // `weights` is left with the weights after dropout, and `biases` with the cotangents of the scores.
  NOINLINE void softmax_gradient(int lane, Matrix<T> cotangents) const {
    const V peak = find_scores(lane);
    const Dropout draws = dropout(lane);
    const T scale = real(problem.scale), gain = real(problem.gain);
    T *const p = weights.data + lane, *const g = cotangents.data + lane;
    T* const of_scores = problem.of_bias.strides ? biases.data + lane : nullptr;
    V sum{}, dot{};
    each_key([&](i64 j) INLINE_LAMBDA {
      const V power = exp(load<L>(p + j * BLOCK) - peak), factor = draws.where_kept(j, filled<V>(gain), V{});
      const V of_weight = load<L>(g + j * BLOCK) * factor;
      sum += power;
      dot = fma(power, of_weight, dot);
      store(p + j * BLOCK, factor == 0 ? -power : power);  // the sign saves drawing again
      store(g + j * BLOCK, of_weight);
    });
    const V inverse = reciprocal_or_zero(sum), mean = dot * inverse;
    each_key([&](i64 j) INLINE_LAMBDA {
      const V weight = load<L>(p + j * BLOCK) * inverse, of_score = abs(weight) * (load<L>(g + j * BLOCK) - mean);
      store(p + j * BLOCK, weight < 0 ? V{} : weight * gain);
      store(g + j * BLOCK, of_score * scale);
      if (of_scores) store(of_scores + j * BLOCK, of_score);
    });
  }

 public:
  INLINE Task(const Problem& problem, Table table, i64 task, void* scratch)
      : problem(problem), table(table), task(task), unused((char*)scratch) {}

  INLINE void forward() {
    const Matrix<T> all_q = locate<T>(problem.q), y = locate<T>(problem.y);
    pack_keys();
    each_block(y, width, [&] {
      if (!count) return;
      find_products(all_q);
      V factors[BLOCK / L];
      for (int lane = 0; lane < count; lane += L) factors[lane / L] = softmax(lane);
      sum_over_keys(v, width, weights);
      for (int i = 0; i < width; i++)
        for (int lane = 0; lane < count; lane += L) {
          T* const sums = in_lanes.from(i, lane).data;
          store(sums, load<L>(sums) * factors[lane / L]);
        }
      copy(in_lanes.transposed(), y.from(first), count, width);
    });
  }

  INLINE void backward() {
    const Matrix<T> all_q = locate<T>(problem.q), all_g = locate<T>(problem.g);
    const Matrix<T> of_q = locate<T>(problem.of_q), of_bias = locate<T>(problem.of_bias);
    const Matrix<T> all_of_k = locate<T>(problem.of_k), all_of_v = locate<T>(problem.of_v);
    const Matrix<T> g = allocate(BLOCK, width), cotangents = allocate(keys, BLOCK);
    const Matrix<T> of_k = allocate(keys, depth), of_v = allocate(keys, width);
    pack_keys();
    clear(of_k, 1, (T*)unused - of_k.data);
    each_block(of_q, depth, [&] {
      if (of_bias.data && task % problem.sharing == 0)
        clear(of_bias.from(first), least(BLOCK, queries - first), keys);
      if (!count) return;
      find_products(all_q);
      multiply_by_block(v, all_g, g, width, cotangents);
      for (int lane = 0; lane < count; lane += L) softmax_gradient(lane, cotangents);
      each_span([&](int j, int n, bool) {
        if (all_of_k.data) multiply(cotangents.from(j), q, of_k.from(j), n, depth, count, true);
        if (all_of_v.data) multiply(weights.from(j), g, of_v.from(j), n, width, count, true);
        if (of_bias.data) copy(biases.from(j).transposed(), of_bias.from(first, j), count, least(n, keys - j), true);
      });
      if (!of_q.data) return;
      sum_over_keys(k, depth, cotangents);
      copy(in_lanes.transposed(), of_q.from(first), count, depth);
    });
    if (all_of_k.data) copy(of_k, all_of_k, keys, depth);
    if (all_of_v.data) copy(of_v, all_of_v, keys, width);
  }
};

// A Kernel of words.h, whose data is a Problem.
template <class T, int L, int ROWS> void attend(const Word* data, Table table, i64, int part, bool, void* scratch) {
  const Problem& problem = *(const Problem*)data;
  for (i64 number = problem.bounds[part]; number < problem.bounds[part + 1]; number++) {
    Task<T, L, ROWS> task(problem, table, number, scratch);
    if (problem.g.strides) task.backward();
    else task.forward();
  }
}

}  // namespace nnf::attention
