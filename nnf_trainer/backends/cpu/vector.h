// Vectors of L lanes, on the GCC and Clang extensions. A value that is equal in all lanes is a plain scalar.
//
// System headers would take longer to compile than most programs do, so none is included.
#pragma once

#define INLINE inline __attribute__((always_inline))
#define INLINE_LAMBDA __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")

namespace nnf {

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

template <class T, int L> struct vector_of {
  typedef T type __attribute__((vector_size(sizeof(T) * L)));
  typedef T unaligned __attribute__((vector_size(sizeof(T) * L), aligned(1), may_alias));
};
template <class T, int L> using vec = typename vector_of<T, L>::type;
template <int L> using mask = vec<i32, L>;  // a vector of bools: all bits set for true

template <class V> constexpr int lanes = sizeof(V) / sizeof(V{}[0]);
template <class V> using lane_of = decltype(+V{}[0]);  // a lane's type, or int if that is narrower
template <class To, class From> INLINE To bits(From x) { return __builtin_bit_cast(To, x); }
// x in every lane. Subtracting zero keeps the sign of -0.0, which adding would lose.
template <int L, class T> INLINE vec<T, L> splat(T x) { return x - vec<T, L>{}; }
template <int L> INLINE mask<L> splat_mask(bool x) { return splat<L>(-i32(x)); }
INLINE constexpr i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 clamped(i64 i, i64 extent) { return i < 0 ? 0 : least(i, extent - 1); }

template <class T, class V> INLINE vec<T, lanes<V>> convert(V x) {
#if defined(__AVX512F__) && !defined(__clang__)  // GCC would take each half of the vector by itself
  using To = vec<T, lanes<V>>;
  if constexpr (__is_same(V, vec<u16, 16>) && __is_same(T, u32))
    return bits<To>(__builtin_ia32_pmovzxwd512_mask(bits<vec<i16, 16>>(x), vec<i32, 16>{}, -1));
  if constexpr (__is_same(V, vec<u32, 16>) && __is_same(T, u16))
    return bits<To>(__builtin_ia32_pmovdw512_mask(bits<vec<i32, 16>>(x), vec<i16, 16>{}, -1));
#endif
  // Between 1-byte and 4-byte lanes, GCC would go lane by lane. It does two steps by whole vectors.
  constexpr bool by_way_of_i16 = sizeof(T) * sizeof(x[0]) == 4 && sizeof(T) != 2;
  if constexpr (by_way_of_i16) return convert<T>(convert<i16>(x));
  else return __builtin_convertvector(x, vec<T, lanes<V>>);
}

template <int L> INLINE vec<i32, L> lane_numbers() {
  static constexpr i32 numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return *(const typename vector_of<i32, L>::unaligned*)numbers;
}

// The vector whose first n lanes are lane(0), lane(1) and so on. The others are zero.
template <int L, class F> INLINE auto build(int n, F lane) {
  vec<decltype(lane(0)), L> result{};
  for (int l = 0; l < n; l++) result[l] = lane(l);
  return result;
}

template <int L, class T> INLINE vec<T, L> load(const T* p) {
  return *(const typename vector_of<T, L>::unaligned*)p;
}
template <class T, class V> INLINE void store(T* p, V x) {
  *(typename vector_of<T, lanes<V>>::unaligned*)p = x;
}

// The pointer that a masked load or store of integers takes.
#ifdef __clang__
#define MASKED(T, L, p) (vec<T, L>*)(p)
#else
#define MASKED(T, L, p) (T*)(p)
#endif

// These two touch only the first n lanes' memory. They take several times as long to compile.
// AVX2's masks count in units of 4 bytes, 8 / L to a lane.
template <int L, class T> INLINE vec<T, L> load(const T* p, int n) {
  using V [[maybe_unused]] = vec<T, L>;
  if (__builtin_constant_p(n) && n == L) return load<L>(p);
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  if constexpr (sizeof(V) == 64 && sizeof(T) == 4)
    return bits<V>(__builtin_ia32_loadups512_mask((const f32*)p, vec<f32, 16>{}, (1u << n) - 1));
  if constexpr (sizeof(V) == 64 && sizeof(T) == 8)
    return bits<V>(__builtin_ia32_loadupd512_mask((const f64*)p, vec<f64, 8>{}, (1u << n) - 1));
  if constexpr (sizeof(V) == 64 && sizeof(T) == 2)
    return bits<V>(__builtin_ia32_loaddquhi512_mask(MASKED(i16, 32, p), vec<i16, 32>{}, (1ull << n) - 1));
  if constexpr (sizeof(V) == 32 && sizeof(T) == 2)
    return bits<V>(__builtin_ia32_loaddquhi256_mask(MASKED(i16, 16, p), vec<i16, 16>{}, (1u << n) - 1));
#endif
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32 && sizeof(T) >= 4)
    return bits<V>(__builtin_ia32_maskloadps256((const vec<f32, 8>*)p, lane_numbers<8>() < n * (8 / L)));
#endif
  return n == L ? load<L>(p) : build<L>(n, [=](int l) { return p[l]; });
}

template <class T, class V> INLINE void store(T* p, V x, int n) {
  constexpr int L = lanes<V>;
  if (__builtin_constant_p(n) && n == L) return store(p, x);
#if defined(__AVX512BW__) && defined(__AVX512VL__)
  if constexpr (sizeof(V) == 64 && sizeof(T) == 4)
    return __builtin_ia32_storeups512_mask((f32*)p, bits<vec<f32, 16>>(x), (1u << n) - 1);
  if constexpr (sizeof(V) == 64 && sizeof(T) == 8)
    return __builtin_ia32_storeupd512_mask((f64*)p, bits<vec<f64, 8>>(x), (1u << n) - 1);
  if constexpr (sizeof(V) == 32 && sizeof(T) == 2)
    return __builtin_ia32_storedquhi256_mask(MASKED(i16, 16, p), bits<vec<i16, 16>>(x), (1u << n) - 1);
#endif
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32 && sizeof(T) >= 4)
    return __builtin_ia32_maskstoreps256((vec<f32, 8>*)p, lane_numbers<8>() < n * (8 / L),
                                         bits<vec<f32, 8>>(x));
#endif
  if (n == L) return store(p, x);
  for (int l = 0; l < n; l++) p[l] = x[l];
}

// A list of numbers as a type. counting<N> converts to indices<0, 1, ..., N - 1>.
template <int... I> struct indices {};
template <int N, int... I> struct counting : counting<N - 1, N - 1, I...> {};
template <int... I> struct counting<0, I...> : indices<I...> {};

template <class T, class V, int... I> INLINE auto gather_each(const T* p, V offsets, int n, indices<I...>) {
  return vec<T, lanes<V>>{(I < n ? p[offsets[I]] : T())...};
}

// p[offsets[l]] in each of the first n lanes, and zero in the others.
template <int L, class T> INLINE vec<T, L> gather(const T* p, vec<i32, L> offsets, int n) {
  constexpr int FEW = 4;  // lanes, for which the instruction would take as long as for all
  if (__builtin_constant_p(n) && n <= FEW) return gather_each(p, offsets, n, counting<L>{});
#ifdef __AVX512F__
  if constexpr (L == 16 && sizeof(T) == 4)
    return bits<vec<T, L>>(__builtin_ia32_gathersiv16sf(vec<f32, 16>{}, p, offsets, (1u << n) - 1, 4));
#endif
  if (n == L) return gather_each(p, offsets, L, counting<L>{});
  return build<L>(n, [&](int l) { return p[offsets[l]]; });
}

// Makes the compiler hold x in a register. For some processors GCC would rather load it again at each use.
template <class V> INLINE V in_register(V x) {
#ifdef __AVX512F__
  if constexpr (sizeof(V) == 64) asm("" : "+v"(x));
#endif
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32) asm("" : "+x"(x));
#endif
  return x;
}

// Holds x in its register up to here. At its last use GCC would give that register to the result instead.
template <class V> INLINE void keep_alive([[maybe_unused]] V x) {
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32) asm volatile("" : : "x"(x));
#endif
}

// Hides how an integer or a pointer was computed. GCC would otherwise keep a register for each address that it
// goes into, and step them all.
template <class T> INLINE T opaque(T x) {
  asm("" : "+r"(x));
  return x;
}

template <class V> INLINE V select(mask<lanes<V>> condition, V a, V b) {
  return __builtin_convertvector(condition, decltype(a < b)) ? a : b;
}

// a * b + c. The compiler may not fuse these by itself, because PyTorch's pointwise ops do not.
INLINE f32 fma(f32 a, f32 b, f32 c) { return __builtin_fmaf(a, b, c); }
INLINE f64 fma(f64 a, f64 b, f64 c) { return __builtin_fma(a, b, c); }
template <class V> INLINE V fma(V a, V b, V c) {
  [[maybe_unused]] constexpr bool single = sizeof(a[0]) == 4;
#ifdef __AVX512F__
  constexpr int ALL_LANES = -1, USUAL_ROUNDING = 4;
  if constexpr (sizeof(V) == 64 && single)
    return __builtin_ia32_vfmaddps512_mask(a, b, c, ALL_LANES, USUAL_ROUNDING);
  if constexpr (sizeof(V) == 64 && !single)
    return __builtin_ia32_vfmaddpd512_mask(a, b, c, ALL_LANES, USUAL_ROUNDING);
#endif
#if defined(__FMA__) && __has_builtin(__builtin_elementwise_fma)  // newer Clangs lack the two below
  if constexpr (sizeof(V) == 32) return __builtin_elementwise_fma(a, b, c);
#elif defined(__FMA__)
  if constexpr (sizeof(V) == 32 && single) return __builtin_ia32_vfmaddps256(a, b, c);
  if constexpr (sizeof(V) == 32 && !single) return __builtin_ia32_vfmaddpd256(a, b, c);
#endif
#ifdef __ARM_FEATURE_FMA
  V result;
  UNROLL for (int l = 0; l < lanes<V>; l++)
    result[l] = single ? __builtin_fmaf(a[l], b[l], c[l]) : lane_of<V>(__builtin_fma(a[l], b[l], c[l]));
  return result;
#else
  return a * b + c;
#endif
}

#ifdef __AVX512BF16__
// Each lane of `a` and `b` holds two bfloat16 numbers, and both products are added. Subnormal numbers count as zero.
INLINE vec<f32, 16> fma(vec<u32, 16> a, vec<u32, 16> b, vec<f32, 16> c) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));  // the builtin's types differ between compilers
  return c;
}
#endif

// Exchanges each lane with the one that is Distance away, a power of two.
template <int Distance, class V, int... I> INLINE V swap_lanes(V x, indices<I...>) {
  return __builtin_shufflevector(x, x, (I ^ Distance)...);
}

// All lanes, combined pairwise.
template <class V, class F, int Distance = lanes<V> / 2> INLINE lane_of<V> fold(V x, F combine) {
  if constexpr (Distance == 0) return x[0];
  else return fold<V, F, Distance / 2>(combine(x, swap_lanes<Distance>(x, counting<lanes<V>>{})), combine);
}

// Within each Group of lanes, runs of Run lanes of `a` and `b` in turn: from the group's lower half if Half is 0,
// else from its upper half.
template <int Half, int Group, int Run, class V, int... I> INLINE V interleave(V a, V b, indices<I...>) {
  constexpr int FIRST = Half * Group / 2;
  return __builtin_shufflevector(
      a, b, (I / Group * Group + FIRST + I % Group / Run / 2 * Run + I % Run + I / Run % 2 * lanes<V>)...);
}

// Transposes Group / Run vectors that are Apart from each other, as runs within groups, by perfect shuffles.
template <int Group, int Run, int Apart, class V> INLINE void transpose_runs(V* rows) {
  constexpr int N = Group / Run;
  if constexpr (N > 1) {
    UNROLL for (int round = 1; round < N; round *= 2) {
      V mixed[N];
      UNROLL for (int i = 0; i < N / 2; i++) {
        const V a = rows[i * Apart], b = rows[(i + N / 2) * Apart];
        mixed[2 * i] = interleave<0, Group, Run>(a, b, counting<lanes<V>>{});
        mixed[2 * i + 1] = interleave<1, Group, Run>(a, b, counting<lanes<V>>{});
      }
      UNROLL for (int i = 0; i < N; i++) rows[i * Apart] = mixed[i];
    }
  }
}

// Transposes a square of L vectors. Shuffles are cheapest within 16 bytes, so those squares go first.
template <class V, int L> INLINE void transpose(V (&rows)[L]) {
  constexpr int SMALL = least(L, 16 / sizeof(rows[0][0]));
  UNROLL for (int i = 0; i < L; i += SMALL) transpose_runs<SMALL, 1, 1>(rows + i);
  UNROLL for (int i = 0; i < SMALL; i++) transpose_runs<L, SMALL, SMALL>(rows + i);
}

}  // namespace nnf
