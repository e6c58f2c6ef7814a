// Attention and its gradient, a block of queries at a time. attention.py says what the operands mean.
//
// A block's scores are a strip in the thread's scratch memory, with a row for each key and a lane for each query.
// So a softmax never adds across lanes, and the keys that a block cannot see are simply rows to leave out.
//
// The strip holds all of a block's keys at once, and the gradient computes it again. So it needs nothing from the
// forward pass, and uses the plain formulas, in which a query that sees one key gets a gradient of exactly zero.
#pragma once
#include "matrices.h"
#include "pointwise.h"

namespace nnf::attention {

constexpr int BLOCK = 32;          // queries, one for each bit of a word of the mask
constexpr int UNIT = 16;           // a multiple of every vector and tile, to which scratch matrices are padded
constexpr int LONGEST_SPAN = 128;  // keys, so that their part of a strip stays in the first cache

// A matrix for each task. An operand that is absent has no `strides`.
struct Operand {
  Word place, offset, row, column;
  Pointer<const Word> strides;  // along each of `Problem::axes`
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
  Operand y, of_q, of_k, of_v, of_bias;
};

// Adjacent keys, in whole tiles.
struct Span {
  int start, count;
};

// `exp` for x <= 0, in fewer steps.
template <class V> INLINE V exp_below_one(V x) { return x < Format<V>::VANISHES ? V{} : Exponential<V>(x).value(); }

template <class V> INLINE V reciprocal_or_zero(V x) { return x == 0 ? V{} : 1 / x; }

// The first `n` elements of a row.
template <int L> NOINLINE mask<L> elements(const Matrix<i32>& row, int n) {
  if (row.column == 1 && n == L) return load<L>(row.data);
  return build<L>(n, [&](int l) { return row.data[l * row.column]; });
}

// A word for each key, as one vector of queries reads it. With no words, every bit is set.
template <int L> struct Bits {
  const i32* words;
  mask<L> own;

  INLINE Bits(const i32* words, int lane) : words(words), own(splat<L>(1) << (lane_numbers<L>() + lane)) {}

  // x for the queries whose bit for key j is set, and `other` for the rest.
  template <class V> INLINE V where_set(i64 j, V x, V other = V{}) const {
    return words ? select((own & words[j]) != 0, x, other) : x;
  }
};

// Which weights one vector of queries keeps. The draws are those of graph/randomness.py.
template <int L> struct Dropout {
  Bits<L> kept;
  bool draws;
  mask<L> counters;
  i32 first_key, second_key, threshold;

  // x for the queries that keep their weight for key j, and zero for the others.
  template <class V> INLINE V where_kept(i32 j, V x) const {
    x = kept.where_set(j, x);
    if (!draws) return x;
    return select((mix(mix((counters + j) ^ first_key) ^ second_key) & 0xFFFFFF) < threshold, x, V{});
  }
};

// One stripe of one head. Of n stripes, each has every n-th block of queries.
template <class T, int L, int ROWS> class Task : Algebra<T, L, ROWS> {
  using V = vec<T, L>;
  using I = mask<L>;
  using Base = Algebra<T, L, ROWS>;
  using Base::clear, Base::copy, Base::expect, Base::multiply;
  static constexpr T INFINITE = __builtin_inf();

  const Problem& problem;
  const Table table;
  const Word *const position, *const next_position;  // along `problem.axes`
  char* unused;                                      // where the rest of the scratch memory starts
  const int queries = problem.queries, keys = problem.keys, depth = problem.depth, width = problem.width;
  const Matrix<T> all_q = locate<T>(problem.q), bias = locate<T>(problem.bias);
  const Matrix<u8> live = locate<u8>(problem.live);
  const Matrix<i32> visible = locate<i32>(problem.visible), counters = locate<i32>(problem.counters);

  // The block in hand.
  int first, count;                           // of its queries, up to the last that sees a key
  u32 active;                                 // a bit for each of them that sees a key
  i32* const watchers = allocate<i32>(keys);  // for each key, a bit for each of them that sees it
  i32* const counted = problem.counted.strides ? allocate<i32>(keys) : nullptr;  // likewise
  i32* const kept = problem.kept.strides ? allocate<i32>(keys) : nullptr;
  Span* const spans = allocate<Span>(keys);  // of the keys that it sees
  int span_count;
  const Matrix<T> q = allocate(BLOCK, depth), in_lanes = allocate(depth > width ? depth : width, BLOCK);
  const Matrix<T> weights = allocate(keys, BLOCK), biases = allocate(bias.data ? keys : 0, BLOCK);  // strips

  // The whole head.
  i32* const seen = allocate<i32>(keys);  // zero for the keys that no query sees
  const Matrix<T> k = allocate(keys, depth), v = allocate(keys, width);

  static constexpr i64 padded(i64 size) { return (size + UNIT - 1) / UNIT * UNIT; }

  template <class E> INLINE E* allocate(i64 size) {
    E* const start = (E*)unused;
    unused += padded(size) * sizeof(E);
    return start;
  }

  INLINE Matrix<T> allocate(i64 rows, i64 columns) {
    return {allocate<T>(padded(rows) * padded(columns)), padded(columns), 1};
  }

  NOINLINE void* start_of(const Operand& operand, i64 item_bytes, const Word* at) const {
    i64 offset = operand.offset;
    for (int axis = 0; axis < problem.rank; axis++) offset += at[axis] * operand.strides[axis];
    return (char*)buffer(table, operand.place) + offset * item_bytes;
  }

  template <class E> INLINE Matrix<E> locate(const Operand& operand, bool of_next_task = false) const {
    const Word* const at = of_next_task ? next_position : position;
    return {operand.strides ? (E*)start_of(operand, sizeof(E), at) : nullptr, operand.row, operand.column};
  }

  // Takes up the block that starts at query `start`, and adds its keys to `seen`.
  NOINLINE void look_from(int start) {
    const int size = least(BLOCK, queries - start);
    u32 asking = ~0u >> (BLOCK - size);
    if (live.data)
      for (int i = 0; i < size; i++) asking &= ~(u32(!*live.from(start + i).data) << i);
    I any{};
    for (int j = 0; j < keys; j += L) {
      const I key = lane_numbers<L>() + j;
      I words = key < keys & i32(asking);
      if (problem.causal) {
        const I earlier = key - start;  // how many of the block's queries come before the key
        words &= earlier <= 0 ? splat<L>(-1) : (earlier < BLOCK) & splat<L>(-1) << (earlier & (BLOCK - 1));
      }
      if (visible.data && asking) words &= elements<L>(visible.from(start / BLOCK, j), least(L, keys - j));
      store(watchers + j, words);
      store(seen + j, load<L>(seen + j) | words);
      any |= words;
    }
    active = fold(any, [](I a, I b) { return a | b; });
    first = start, count = active ? BLOCK - __builtin_clz(active) : 0;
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
    for (int n = 0; n < span_count; n++) function(spans[n].start, spans[n].count);
  }

  template <class F> INLINE void each_key(F function) const {
    for (int n = 0; n < span_count; n++)
      for (i64 j = spans[n].start, end = j + spans[n].count; j < end; j++) function(j);
  }

  // Calls `function` for each of the stripe's blocks, and fills `result` with zeros past the block's `count`.
  template <class F> INLINE void each_block(const Matrix<T>& result, int columns, F function) {
    const int stripe = position[problem.rank - 1], stripes = problem.axes[problem.rank - 1];
    for (int start = stripe * BLOCK; start < queries; start += stripes * BLOCK) {
      look_from(start);
      find_spans(watchers);
      function();
      if (result.data) clear(result.from(start + count), least(BLOCK, queries - start) - count, columns);
    }
  }

  // Keys and values that no query sees may hold anything, so they become zeros.
  NOINLINE void pack_keys() {
    for (int j = 0; j < padded(keys); j += L) store(seen + j, I{}), store(watchers + j, I{});
    int last_query = 0, last_key = 0;
    for (int start = 0; start < queries; start += BLOCK) {
      look_from(start);
      if (count) last_query = first + count;
    }
    find_spans(seen);
    const Matrix<T> all_k = locate<T>(problem.k), all_v = locate<T>(problem.v);
    each_span([&](int j, int n) {
      last_key = least(j + n, keys);
      copy(all_k.from(j), k.from(j), last_key - j, depth);
      copy(all_v.from(j), v.from(j), last_key - j, width);
    });
    each_key([&](i64 j) {
      if (!seen[j]) clear(k.from(j), 1, depth), clear(v.from(j), 1, width);
    });
    if (problem.prefetches) expect_the_rest(last_query, last_key);
  }

  // In the order of use. The next head is likely to have the same mask.
  NOINLINE void expect_the_rest(int last_query, int last_key) {
    const Problem& p = problem;
    expect(all_q, last_query, depth), expect(locate<T>(p.g), last_query, width);
    expect(locate<T>(p.y), last_query, width), expect(locate<T>(p.of_q), last_query, depth);
    expect(locate<T>(p.of_k), last_key, depth), expect(locate<T>(p.of_v), last_key, width);
    expect(locate<T>(p.k, true), last_key, depth), expect(locate<T>(p.v, true), last_key, width);
  }

  // strip = a x', where x is the block's rows of `source`. It leaves x in `rows`, with zeros for idle queries.
  NOINLINE void multiply_by_block(const Matrix<T>& a, const Matrix<T>& source, const Matrix<T>& rows, int length,
                                  const Matrix<T>& strip) {
    const int lanes_used = (count + L - 1) / L * L;
    copy(source.from(first), rows, count, length);
    clear(rows.from(count), 1, (lanes_used - count) * rows.row);
    for (u32 idle = ~active & ~0u >> (BLOCK - count); idle; idle &= idle - 1)
      clear(rows.from(__builtin_ctz(idle)), 1, length);
    copy(rows.transposed(), in_lanes, (length + L - 1) / L * L, lanes_used);
    each_span([&](int j, int n) { multiply(a.from(j), in_lanes, strip.from(j), n, count, length, false); });
  }

  // in_lanes = a' strip
  NOINLINE void sum_over_keys(const Matrix<T>& a, int length, const Matrix<T>& strip) {
    each_span([&](int j, int n) {
      multiply(a.from(j).transposed(), strip.from(j), in_lanes, length, count, n, j != spans->start);
    });
  }

  NOINLINE void fetch_words(const Operand& operand, i32* words) const {
    const Matrix<i32> all = locate<i32>(operand);
    for (int j = 0; j < padded(keys); j += L)
      store(words + j, j < keys ? elements<L>(all.from(first / BLOCK, j), least(L, keys - j)) : I{});
  }

  // Leaves k q' in `weights`, the bias in `biases`, and the block's words in `counted` and `kept`.
  NOINLINE void find_products() {
    multiply_by_block(k, all_q, q, depth, weights);
    if (counted) fetch_words(problem.counted, counted);
    if (kept) fetch_words(problem.kept, kept);
    if (!bias.data) return;
    each_span([&](int j, int n) {
      copy(bias.from(first, j).transposed(), biases.from(j), least(n, keys - j), count);
    });
  }

  // Turns the products of one vector of queries into scores, and returns what to subtract before `exp`.
  NOINLINE V find_scores(int lane) const {
    const Bits<L> is_visible(watchers, lane), is_counted(counted, lane);
    const T scale = real(problem.scale);
    T* const scores = weights.data + lane;
    const T* const addends = bias.data ? biases.data + lane : nullptr;
    V peak = filled<V>(-INFINITE);
    each_key([&](i64 j) INLINE_LAMBDA {
      V score = is_counted.where_set(j, load<L>(scores + j * BLOCK) * scale);
      if (addends) score += load<L>(addends + j * BLOCK);
      score = is_visible.where_set(j, score, filled<V>(-INFINITE));
      store(scores + j * BLOCK, score);
      peak = score > peak ? score : peak;
    });
    return peak == -INFINITE ? V{} : peak;
  }

  INLINE Dropout<L> dropout(int lane) const {
    if (!counters.data) return Dropout<L>{Bits<L>(kept, lane), false, I{}};
    const I own = elements<L>(counters.from(first + lane).transposed(), least(L, count - lane));
    const i32 first_key = *locate<i32>(problem.first_key).data, second_key = *locate<i32>(problem.second_key).data;
    return Dropout<L>{Bits<L>(kept, lane), true, own, first_key, second_key, i32(problem.threshold)};
  }

  // The weights after dropout are what it leaves in `weights`, times what it returns.
  NOINLINE V softmax(int lane) const {
    const V peak = find_scores(lane);
    const Dropout<L> draws = dropout(lane);
    T* const scores = weights.data + lane;
    V sum{};
    each_key([&](i64 j) INLINE_LAMBDA {
      const V power = exp_below_one(load<L>(scores + j * BLOCK) - peak);
      sum += power;
      store(scores + j * BLOCK, draws.where_kept(j, power));
    });
    return reciprocal_or_zero(sum) * T(real(problem.gain));
  }

  // `cotangents` has those of the weights after dropout, and is left with those of the products.
  // `weights` is left with the weights after dropout, and `biases` with the cotangents of the scores.
  NOINLINE void softmax_gradient(int lane, const Matrix<T>& cotangents) const {
    const V peak = find_scores(lane);
    const Dropout<L> draws = dropout(lane);
    const Bits<L> is_counted(counted, lane);
    const T scale = real(problem.scale), gain = real(problem.gain);
    T *const p = weights.data + lane, *const g = cotangents.data + lane;
    T* const of_scores = problem.of_bias.strides ? biases.data + lane : nullptr;
    V sum{}, dot{};
    each_key([&](i64 j) INLINE_LAMBDA {
      const V power = exp_below_one(load<L>(p + j * BLOCK) - peak), factor = draws.where_kept(j, filled<V>(gain));
      const V of_weight = load<L>(g + j * BLOCK) * factor;
      sum += power;
      dot = fma(power, of_weight, dot);
      store(p + j * BLOCK, factor == 0 ? -abs(power) : abs(power));  // the sign saves drawing again
      store(g + j * BLOCK, of_weight);
    });
    const V inverse = reciprocal_or_zero(sum), mean = dot * inverse;
    each_key([&](i64 j) INLINE_LAMBDA {
      const V power = load<L>(p + j * BLOCK), weight = abs(power) * inverse;
      const V of_score = weight * (load<L>(g + j * BLOCK) - mean);
      store(p + j * BLOCK, sign_bit(power) ? V{} : weight * gain);
      store(g + j * BLOCK, is_counted.where_set(j, of_score * scale));
      if (of_scores) store(of_scores + j * BLOCK, of_score);
    });
  }

 public:
  INLINE Task(const Problem& problem, Table table, const Word* position, const Word* next_position, void* scratch)
      : problem(problem), table(table), position(position), next_position(next_position), unused((char*)scratch) {
    pack_keys();
  }

  INLINE void forward() {
    const Matrix<T> y = locate<T>(problem.y);
    each_block(y, width, [&] {
      if (!count) return;
      find_products();
      V factors[BLOCK / L];
      for (int lane = 0; lane < count; lane += L) factors[lane / L] = softmax(lane);
      sum_over_keys(v, width, weights);
      for (int lane = 0; lane < count; lane += L)
        for (T *sums = in_lanes.data + lane, *const end = sums + width * BLOCK; sums < end; sums += BLOCK)
          store(sums, load<L>(sums) == 0 ? V{} : load<L>(sums) * factors[lane / L]);  // a factor may be NaN
      copy(in_lanes.transposed(), y.from(first), count, width);
    });
  }

  // `is_first` says that no task has yet added to this one's matrix of the bias's gradient.
  INLINE void backward(bool is_first) {
    const Matrix<T> all_g = locate<T>(problem.g), of_bias = locate<T>(problem.of_bias);
    const Matrix<T> of_q = locate<T>(problem.of_q);
    const Matrix<T> all_of_k = locate<T>(problem.of_k), all_of_v = locate<T>(problem.of_v);
    const Matrix<T> g = allocate(BLOCK, width), cotangents = allocate(keys, BLOCK);
    const Matrix<T> of_k = allocate(keys, depth), of_v = allocate(keys, width);
    clear(of_k, 1, (T*)unused - of_k.data);  // and of_v
    each_block(of_q, depth, [&] {
      if (of_bias.data && is_first) clear(of_bias.from(first), least(BLOCK, queries - first), keys);
      if (!count) return;
      find_products();
      multiply_by_block(v, all_g, g, width, cotangents);
      for (int lane = 0; lane < count; lane += L) softmax_gradient(lane, cotangents);
      each_span([&](int j, int n) {
        if (all_of_k.data) multiply(cotangents.from(j), q, of_k.from(j), n, depth, count, true);
        if (all_of_v.data) multiply(weights.from(j), g, of_v.from(j), n, width, count, true);
        if (of_bias.data)
          copy(biases.from(j).transposed(), of_bias.from(first, j), count, least(n, keys - j), true);
      });
      if (!of_q.data) return;
      sum_over_keys(k, depth, cotangents);
      copy(in_lanes.transposed(), of_q.from(first), count, depth);
    });
    if (all_of_k.data) copy(of_k, all_of_k, keys, depth);
    if (all_of_v.data) copy(of_v, all_of_v, keys, width);
  }
};

// Where a task is along each axis. After the last task comes the first.
NOINLINE inline void unravel(const Problem& problem, u32 task, Word* position) {
  for (int axis = 0; axis < problem.rank; task /= u32(problem.axes[axis++]))
    position[axis] = task % u32(problem.axes[axis]);
}

// A Kernel of words.h, whose data is a Problem.
template <class T, int L, int ROWS> void attend(const Word* data, Table table, i64, int part, bool, void* scratch) {
  const Problem& problem = *(const Problem*)data;
  Word position[problem.rank], next_position[problem.rank];
  for (u32 number = problem.bounds[part]; number < problem.bounds[part + 1]; number++) {
    unravel(problem, number, position);
    if (problem.prefetches) unravel(problem, number + 1, next_position);
    Task<T, L, ROWS> task(problem, table, position, next_position, scratch);
    if (problem.g.strides) task.backward(number % u32(problem.sharing) == 0);
    else task.forward();
  }
}

}  // namespace nnf::attention
