// Attention and its gradient, a block of queries at a time.
//
// A block's scores are a strip in the thread's scratch memory, with a row for each key and a lane for each query.
// So a softmax never adds across lanes, and the keys that a block cannot see are simply rows to leave out.
//
// The strip holds all of a block's keys at once, and the gradient computes it again. So it needs nothing from the
// forward pass, and uses the plain formulas, in which a query that sees one key gets a gradient of exactly zero.
#pragma once
#include "attention_masks.h"

namespace nnf::attention {

template <class V> struct Pair {
  V first, second;

  INLINE void operator+=(const Pair& other) { first += other.first, second += other.second; }
};

// `exp` for x <= 0, in fewer steps.
template <class V> INLINE V exp_below_one(V x) { return x < Format<V>::VANISHES ? V{} : Exponential<V>(x).value(); }

template <class V> INLINE V reciprocal_or_zero(V x) { return x == 0 ? V{} : 1 / x; }

// One stripe of one head. Of n stripes, each has every n-th block of queries.
template <class T, int L, int ROWS> class Task : Mover<T, L, ROWS> {
  using V = vec<T, L>;
  using Base = Mover<T, L, ROWS>;
  using Base::clear, Base::copy, Base::move, Base::multiply;
  using Base::READ, Base::WRITE, Base::WRITE_ZEROS, Base::EXPECT;
  static constexpr T INFINITE = __builtin_inf();

  const Problem& problem;
  const Operands& operands;
  Scratch scratch;
  Masks<L, ROWS> masks{problem, operands, scratch};
  const int queries = problem.queries, keys = problem.keys, depth = problem.depth, width = problem.width;
  const Tokens<T> all_q = tokens(problem.q, problem.q_slots, depth);
  const Matrix<T> bias = operands.matrix<T>(problem.bias);
  const Matrix<T> k = allocate(keys, depth), v = allocate(keys, width), q = allocate(BLOCK, depth);
  const Matrix<T> in_lanes = allocate(depth > width ? depth : width, BLOCK);  // a block's rows, transposed
  const Matrix<T> weights = allocate(keys, BLOCK), biases = allocate(bias.data ? keys : 0, BLOCK);  // strips

  INLINE Matrix<T> allocate(i64 rows, i64 columns) { return scratch.matrix<T>(rows, columns); }

  INLINE Tokens<T> tokens(const Operand& rows, const Operand& slots, int columns) const {
    return operands.tokens<T>(rows, slots, columns);
  }

  // Calls `function` for each of the stripe's blocks. `result` gets zeros past the block's last active query.
  template <class F> INLINE void each_block(const Tokens<T>& result, F function) {
    for (int start = operands.stripe() * BLOCK; start < queries; start += operands.stripes() * BLOCK) {
      const int size = least(BLOCK, queries - start);
      masks.take_block(start);
      function(start, masks.count, size);
      move(WRITE_ZEROS, result, start + masks.count, size - masks.count);
    }
  }

  // strip = a x', where x is the block's rows of `source`. It leaves x in `rows`, with zeros for idle queries.
  NOINLINE void multiply_by_block(const Matrix<T>& a, const Tokens<T>& source, const Matrix<T>& rows,
                                  const Matrix<T>& strip) {
    const int count = masks.count, length = source.columns;
    move(READ, source, masks.first, count, rows);
    clear(rows.from(count), 1, (padded(count, L) - count) * rows.row);
    for (u32 idle = ~masks.active & ~0u >> (BLOCK - count); idle; idle &= idle - 1)
      clear(rows.from(__builtin_ctz(idle)), 1, length);
    copy(rows.transposed(), in_lanes, padded(length, L), padded(count, L));
    masks.each_span([&](int j, int n) { multiply(a.from(j), in_lanes, strip.from(j), n, count, length, false); });
  }

  // in_lanes = a' strip
  NOINLINE void sum_over_keys(const Matrix<T>& a, int length, const Matrix<T>& strip) {
    bool adds = false;
    masks.each_span([&](int j, int n) {
      multiply(a.from(j).transposed(), strip.from(j), in_lanes, length, masks.count, n, adds);
      adds = true;
    });
  }

  // Leaves k q' in `weights`, and the bias in `biases`.
  NOINLINE void find_products() {
    multiply_by_block(k, all_q, q, weights);
    if (!bias.data) return;
    masks.each_span([&](int j, int n) {
      copy(bias.from(masks.first, j).transposed(), biases.from(j), least(n, keys - j), masks.count);
    });
  }

  // Turns the products of one vector of queries into scores, and returns what to subtract before `exp`.
  NOINLINE V find_scores(int lane) const {
    const Bits<L> visible(masks.visible, lane), counted(masks.counted, lane);
    const T scale = real(problem.scale);
    T* const scores = weights.data + lane;
    const T* const addends = bias.data ? biases.data + lane : nullptr;
    V peak = filled<V>(-INFINITE);
    masks.each_key([&](i64 j) INLINE_LAMBDA {
      V score = counted.where_set(j, load<L>(scores + j * BLOCK) * scale);
      if (addends) score += load<L>(addends + j * BLOCK);
      score = visible.where_set(j, score, filled<V>(-INFINITE));
      store(scores + j * BLOCK, score);
      peak = score > peak ? score : peak;
    });
    return peak == -INFINITE ? V{} : peak;
  }

  // The weights after dropout are what it leaves in `weights`, times what it returns.
  NOINLINE V softmax(int lane) const {
    const V peak = find_scores(lane);
    const Dropout<L> dropout = masks.dropout(lane);
    T* const scores = weights.data + lane;
    const V sum = masks.summed([&](i64 j) INLINE_LAMBDA {
      const V power = exp_below_one(load<L>(scores + j * BLOCK) - peak);
      store(scores + j * BLOCK, dropout.where_kept(j, power));
      return power;
    });
    return reciprocal_or_zero(sum) * T(real(problem.gain));
  }

  // `cotangents` has those of the weights after dropout, and is left with those of the products.
  // `weights` is left with the weights after dropout, and `biases` with the cotangents of the scores.
  NOINLINE void softmax_gradient(int lane, const Matrix<T>& cotangents) const {
    const V peak = find_scores(lane);
    const Dropout<L> dropout = masks.dropout(lane);
    const Bits<L> counted(masks.counted, lane);
    const T scale = real(problem.scale), gain = real(problem.gain);
    T *const p = weights.data + lane, *const g = cotangents.data + lane;
    T* const of_scores = problem.of_bias ? biases.data + lane : nullptr;
    const auto [sum, dot] = masks.summed([&](i64 j) INLINE_LAMBDA {
      const V power = exp_below_one(load<L>(p + j * BLOCK) - peak);
      const V factor = dropout.where_kept(j, filled<V>(gain)), of_weight = load<L>(g + j * BLOCK) * factor;
      store(p + j * BLOCK, factor == 0 ? -abs(power) : abs(power));  // the sign saves drawing again
      store(g + j * BLOCK, of_weight);
      return Pair<V>{power, power * of_weight};
    });
    const V inverse = reciprocal_or_zero(sum), mean = dot * inverse;
    masks.each_key([&](i64 j) INLINE_LAMBDA {
      const V power = load<L>(p + j * BLOCK), weight = abs(power) * inverse;
      const V of_score = weight * (load<L>(g + j * BLOCK) - mean);
      store(p + j * BLOCK, sign_bit(power) ? V{} : weight * gain);
      store(g + j * BLOCK, counted.where_set(j, of_score * scale));
      if (of_scores) store(of_scores + j * BLOCK, of_score);
    });
  }

  // Room for a sum for each key, which is zero where a key may be seen.
  INLINE Matrix<T> sums_for_keys(int columns) {
    const Matrix<T> sums = allocate(keys, columns);
    clear(sums.from(masks.first_seen), 1, padded(masks.end_of_seen - masks.first_seen, ROWS) * sums.row);
    return sums;
  }

  NOINLINE void write_sums(const Matrix<T>& sums, const Tokens<T>& result) {
    const int start = masks.first_seen, end = masks.end_of_seen;
    move(WRITE_ZEROS, result, 0, start);
    move(WRITE, result, start, end - start, sums.from(start));
    move(WRITE_ZEROS, result, end, keys - end);
  }

 public:
  // Packs the keys and values. Those that no query sees may hold anything, so they become zeros.
  INLINE Task(const Problem& problem, const Operands& operands, void* memory)
      : problem(problem), operands(operands), scratch{(char*)memory} {
    const Tokens<T> all_k = tokens(problem.k, problem.k_slots, depth);
    const Tokens<T> all_v = tokens(problem.v, problem.v_slots, width);
    masks.each_span([&](int j, int n) {
      move(READ, all_k, j, least(n, keys - j), k.from(j));
      move(READ, all_v, j, least(n, keys - j), v.from(j));
    });
    masks.each_key([&](i64 j) {
      if (!masks.seen[j]) clear(k.from(j), 1, depth), clear(v.from(j), 1, width);
    });
  }

  // Lists what to prefetch, in the order of use. The next task is likely to have the same mask.
  NOINLINE void look_ahead(const Operands& next) {
    const Problem& p = problem;
    const Tokens<T> by_query[] = {all_q, tokens(p.g, p.g_slots, width), tokens(p.y, p.q_slots, width),
                                  tokens(p.of_q, p.q_slots, depth)};
    const Tokens<T> by_key[] = {tokens(p.of_k, p.k_slots, depth), tokens(p.of_v, p.v_slots, width),
                                next.tokens<T>(p.k, p.k_slots, depth), next.tokens<T>(p.v, p.v_slots, width)};
    for (const Tokens<T>& x : by_query) move(EXPECT, x, masks.first_active, masks.end_of_active - masks.first_active);
    for (const Tokens<T>& x : by_key) move(EXPECT, x, masks.first_seen, masks.end_of_seen - masks.first_seen);
  }

  INLINE void forward() {
    const Tokens<T> y = tokens(problem.y, problem.q_slots, width);
    each_block(y, [&](int first, int count, int) {
      if (!count) return;
      find_products();
      V factors[BLOCK / L];
      for (int lane = 0; lane < count; lane += L) factors[lane / L] = softmax(lane);
      sum_over_keys(v, width, weights);
      for (int lane = 0; lane < count; lane += L)
        for (T *sums = in_lanes.data + lane, *const end = sums + width * BLOCK; sums < end; sums += BLOCK)
          store(sums, load<L>(sums) == 0 ? V{} : load<L>(sums) * factors[lane / L]);  // a factor may be NaN
      move(WRITE, y, first, count, in_lanes.transposed());
    });
  }

  // `is_first` says that no task has yet added to this one's matrix of the bias's gradient.
  INLINE void backward(bool is_first) {
    const Problem& p = problem;
    const Tokens<T> all_g = tokens(p.g, p.g_slots, width), of_q = tokens(p.of_q, p.q_slots, depth);
    const Matrix<T> g = allocate(BLOCK, width), cotangents = allocate(keys, BLOCK);
    const Matrix<T> of_k = sums_for_keys(depth), of_v = sums_for_keys(width), of_bias = operands.matrix<T>(p.of_bias);
    each_block(of_q, [&](int first, int count, int size) {
      if (p.of_bias && is_first) clear(of_bias.from(first), size, keys);
      if (!count) return;
      find_products();
      multiply_by_block(v, all_g, g, cotangents);
      for (int lane = 0; lane < count; lane += L) softmax_gradient(lane, cotangents);
      masks.each_span([&](int j, int n) {
        if (p.of_k) multiply(cotangents.from(j), q, of_k.from(j), n, depth, count, true);
        if (p.of_v) multiply(weights.from(j), g, of_v.from(j), n, width, count, true);
        if (p.of_bias) copy(biases.from(j).transposed(), of_bias.from(first, j), count, least(n, keys - j), true);
      });
      if (!p.of_q) return;
      sum_over_keys(k, depth, cotangents);
      move(WRITE, of_q, first, count, in_lanes.transposed());
    });
    write_sums(of_k, tokens(p.of_k, p.k_slots, depth));
    write_sums(of_v, tokens(p.of_v, p.v_slots, width));
  }
};

// A Kernel of words.h, whose data is a Problem.
template <class T, int L, int ROWS> void attend(const Word* data, Table table, i64, int part, bool, void* scratch) {
  const Problem& problem = *(const Problem*)data;
  Word position[problem.rank], next_position[problem.rank];
  for (u32 number = problem.bounds[part]; number < problem.bounds[part + 1]; number++) {
    const Operands operands(problem, table, number, position);
    Task<T, L, ROWS> task(problem, operands, scratch);
    if (problem.prefetches) task.look_ahead(Operands(problem, table, number + 1, next_position));
    if (problem.g) task.backward(number % u32(problem.sharing) == 0);
    else task.forward();
  }
}

}  // namespace nnf::attention
