// Which keys a block of queries sees, and which of its weights dropout keeps.
#pragma once
#include "attention_operands.h"
#include "pointwise.h"

namespace nnf::attention {

constexpr int LONGEST_SPAN = 128;  // keys, so that their part of a strip stays in the first cache
constexpr int TERMS_OF_A_PART = 16;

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

// Adjacent keys, in whole tiles.
struct Span {
  int start, count;
};

// The masks of one head, a block at a time. At first the keys in hand are those that any block sees.
template <int L, int ROWS> class Masks {
  using I = mask<L>;

  const Problem& problem;
  const Operands& operands;
  const int queries = problem.queries, keys = problem.keys;
  const Matrix<i32> live = operands.matrix<i32>(problem.live), all_visible = operands.matrix<i32>(problem.visible);
  Span* const spans;  // of the keys in hand
  int span_count;

  // Fills `visible` for the block that starts at query `start`, and adds its keys to `seen`.
  NOINLINE void look_from(int start) {
    u32 asking = ~0u >> (BLOCK - least(BLOCK, queries - start));
    if (live.data) asking &= *live.from(start / BLOCK).data;
    I any{};
    for (int j = first_seen / L * L; asking && j < end_of_seen; j += L) {
      const I key = lane_numbers<L>() + j;
      I words = (key < keys) & i32(asking);
      if (problem.causal) {
        const I earlier = key - start;  // how many of the block's queries come before the key
        words &= earlier <= 0 ? splat<L>(-1) : (earlier < BLOCK) & splat<L>(-1) << (earlier & (BLOCK - 1));
      }
      if (all_visible.data) words &= elements<L>(all_visible.from(start / BLOCK, j), least(L, keys - j));
      store(visible + j, words);
      store(seen + j, load<L>(seen + j) | words);
      any |= words;
    }
    active = fold(any, [](I a, I b) { return a | b; });
    first = start, count = active ? BLOCK - __builtin_clz(active) : 0;
  }

  // Covers the keys whose word is not zero.
  NOINLINE void find_spans(const i32* words) {
    int n = 0;
    for (int j = first_seen; j < end_of_seen; j += ROWS) {
      i32 any = 0;
      UNROLL for (int i = 0; i < ROWS; i++) any |= words[j + i];
      if (!any) continue;
      const bool continues = n && spans[n - 1].start + spans[n - 1].count == j;
      if (continues && spans[n - 1].count < LONGEST_SPAN) spans[n - 1].count += ROWS;
      else spans[n++] = {j, ROWS};
    }
    span_count = n;
  }

  NOINLINE void fetch(const Operand& operand, i32* words) const {
    const Matrix<i32> all = operands.matrix<i32>(operand);
    for (int j = first_seen / L * L; j < padded(end_of_seen); j += L)
      store(words + j, j < keys ? elements<L>(all.from(first / BLOCK, j), least(L, keys - j)) : I{});
  }

 public:
  // Of the whole head.
  i32* const seen;                                // zero for the keys that no query sees
  int first_seen = 0, end_of_seen = keys;         // no query sees a key outside them
  int first_active = queries, end_of_active = 0;  // no query outside them sees a key

  // Of the block in hand.
  int first, count;                                 // its queries, up to the last that sees a key
  u32 active;                                       // a bit for each of them that does
  i32 *const visible, *const counted, *const kept;  // a word for each key. The last two may be null

  NOINLINE Masks(const Problem& problem, const Operands& operands, Scratch& scratch)
      : problem(problem), operands(operands), spans(scratch.list<Span>(keys)), seen(scratch.list<i32>(keys)),
        visible(scratch.list<i32>(keys)), counted(problem.counted ? scratch.list<i32>(keys) : nullptr),
        kept(problem.kept ? scratch.list<i32>(keys) : nullptr) {
    for (int j = 0; j < padded(keys); j += L) store(seen + j, I{}), store(visible + j, I{});
    for (int start = 0; start < queries; start += BLOCK) {
      look_from(start);
      if (count) first_active = least(first_active, first), end_of_active = first + count;
    }
    find_spans(seen);
    first_seen = span_count ? spans[0].start : 0;
    end_of_seen = span_count ? least(keys, spans[span_count - 1].start + spans[span_count - 1].count) : 0;
  }

  // Takes the block that starts at query `start` in hand.
  INLINE void take_block(int start) {
    look_from(start);
    if (!count) return;
    find_spans(visible);
    if (counted) fetch(problem.counted, counted);
    if (kept) fetch(problem.kept, kept);
  }

  INLINE Dropout<L> dropout(int lane) const {
    if (!problem.counters) return Dropout<L>{Bits<L>(kept, lane), false, I{}};
    const Matrix<i32> counters = operands.matrix<i32>(problem.counters).from(first + lane).transposed();
    return Dropout<L>{Bits<L>(kept, lane), true, elements<L>(counters, least(L, count - lane)),
                      *operands.matrix<i32>(problem.first_key).data, *operands.matrix<i32>(problem.second_key).data,
                      i32(problem.threshold)};
  }

  // `function` takes a span's first key, and its size. The last tile may reach past the last key.
  template <class F> INLINE void each_span(F function) const {
    for (int n = 0; n < span_count; n++) function(spans[n].start, spans[n].count);
  }

  template <class F> INLINE void each_key(F function) const {
    each_span([&](i64 j, i64 n) INLINE_LAMBDA {
      for (const i64 end = j + n; j < end; j++) function(j);
    });
  }

  // The sum over the keys of what `function` returns. Sums of a few terms come first, so that less is lost.
  template <class F> INLINE auto summed(F function) const {
    decltype(function(0)) total{};
    each_span([&](i64 j, i64 n) INLINE_LAMBDA {
      for (const i64 end = j + n; j < end;) {
        decltype(total) part{};
        for (const i64 stop = least(j + TERMS_OF_A_PART, end); j < stop; j++) part += function(j);
        total += part;
      }
    });
    return total;
  }
};

}  // namespace nnf::attention
