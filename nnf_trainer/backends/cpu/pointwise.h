// The pointwise ops, for scalars and vectors alike. NaN and infinity behave as in PyTorch.
//
// Scalars go to libm. The vector functions are within a few ulp, in either precision. Their polynomials are
// minimax or Chebyshev fits over the ranges given.
#pragma once
#include "vector.h"

namespace nnf {

#define FROM_LIBM(name, function)                               \
  INLINE f32 name(f32 x) { return __builtin_##function##f(x); } \
  INLINE f64 name(f64 x) { return __builtin_##function(x); }
FROM_LIBM(exp, exp)
FROM_LIBM(expm1, expm1)
FROM_LIBM(log, log)
FROM_LIBM(log1p, log1p)
FROM_LIBM(sqrt, sqrt)
FROM_LIBM(tanh, tanh)
FROM_LIBM(erf, erf)
FROM_LIBM(sin, sin)
FROM_LIBM(cos, cos)
FROM_LIBM(floor, floor)
FROM_LIBM(round, nearbyint)
#undef FROM_LIBM

template <class V> constexpr bool is_single = sizeof(V{}[0]) == 4;
template <class V> constexpr bool is_float = lane_of<V>(0.5) != 0;
template <class V> INLINE V filled(lane_of<V> x) { return splat<lanes<V>>(x); }
template <class V> INLINE auto sign_bit(V x) {
  return bits<decltype(x < x)>(x) & bits<decltype(x < x)>(filled<V>(-0.0));
}
template <class V> INLINE V times_sign_of(V x, V sign) {
  return bits<V>(bits<decltype(x < x)>(x) ^ sign_bit(sign));
}

INLINE f32 abs(f32 x) { return __builtin_fabsf(x); }
INLINE f64 abs(f64 x) { return __builtin_fabs(x); }
INLINE i32 abs(i32 x) { return x < 0 ? -x : x; }
INLINE i64 abs(i64 x) { return x < 0 ? -x : x; }
template <class V> INLINE V abs(V x) {
  if constexpr (is_float<V>) return times_sign_of(x, x);
  else return x < 0 ? -x : x;
}

// b != b holds for NaN alone. A NaN in a survives because it fails every comparison.
template <class V> INLINE V maximum(V a, V b) { return b != b ? b : b > a ? b : a; }
template <class V> INLINE V minimum(V a, V b) { return b != b ? b : b < a ? b : a; }

// Integer division by zero gives zero, and never traps.
template <class T> INLINE T quotient(T a, T b) { return b == 0 ? 0 : b == -1 ? -a : a / b; }
INLINE i32 div(i32 a, i32 b) { return quotient(a, b); }
INLINE i64 div(i64 a, i64 b) { return quotient(a, b); }
INLINE i32 rem(i32 a, i32 b) { return b ? a - div(a, b) * b : 0; }
INLINE i64 rem(i64 a, i64 b) { return b ? a - div(a, b) * b : 0; }
INLINE f32 rem(f32 a, f32 b) { return __builtin_fmodf(a, b); }
INLINE f64 rem(f64 a, f64 b) { return __builtin_fmod(a, b); }
INLINE f32 pow(f32 a, f32 b) { return __builtin_powf(a, b); }
INLINE f64 pow(f64 a, f64 b) { return __builtin_pow(a, b); }
template <class V> V div(V a, V b) {
  return build<lanes<V>>(lanes<V>, [&](int l) { return div(a[l], b[l]); });
}
template <class V> V rem(V a, V b) {
  return build<lanes<V>>(lanes<V>, [&](int l) { return rem(a[l], b[l]); });
}
template <class V> V pow(V a, V b) {
  return build<lanes<V>>(lanes<V>, [&](int l) { return pow(a[l], b[l]); });
}

// The hash of graph/interpreter.py.
template <class U> INLINE U scramble(U x) {
  x = (x ^ (x >> 16)) * 0x7feb352du;
  x = (x ^ (x >> 15)) * 0x846ca68bu;
  return x ^ (x >> 16);
}
INLINE i32 mix(i32 x) { return scramble(u32(x)); }
template <class V> INLINE V mix(V x) { return bits<V>(scramble(bits<vec<u32, lanes<V>>>(x))); }

template <class V> INLINE V sqrt(V x) {
#if defined(__AVX512F__) && !defined(__clang__)
  if constexpr (sizeof(V) == 64 && is_single<V>) return __builtin_ia32_sqrtps512_mask(x, x, -1, 4);
  if constexpr (sizeof(V) == 64 && !is_single<V>) return __builtin_ia32_sqrtpd512_mask(x, x, -1, 4);
#endif
#if defined(__AVX__) && !defined(__clang__)
  if constexpr (sizeof(V) == 16 && is_single<V>) return __builtin_ia32_sqrtps(x);
  if constexpr (sizeof(V) == 32 && is_single<V>) return __builtin_ia32_sqrtps256(x);
  if constexpr (sizeof(V) == 32 && !is_single<V>) return __builtin_ia32_sqrtpd256(x);
#endif
  UNROLL for (int l = 0; l < lanes<V>; l++) x[l] = sqrt(x[l]);
  return x;
}

// Adding 2^23 (2^52 for float64) leaves no room for a fraction, and ties go to even.
template <class V> INLINE V round(V x) {
  const lane_of<V> whole = is_single<V> ? 0x1p23 : 0x1p52;
  return abs(x) < whole ? times_sign_of((abs(x) + whole) - whole, x) : x;
}
template <class V> INLINE V floor(V x) {
  const V nearest = round(x);
  return nearest > x ? nearest - 1 : nearest;
}

// Horner's rule, highest power first.
template <class V, class... C> INLINE V polynomial(V x, f64 leading, C... coefficients) {
  V result = filled<V>(leading);
  ((result = fma(result, x, filled<V>(coefficients))), ...);
  return result;
}

// The layout of a vector's numbers.
template <class V> struct Format {
  using Bits = decltype(V{} < V{});
  static constexpr int FRACTION = is_single<V> ? 23 : 52, BIAS = is_single<V> ? 127 : 1023;
  // Adding this rounds a number to an integer, which is then in the low bits.
  static constexpr lane_of<V> ROUNDER = 1.5 * (1ll << FRACTION);
  // In two parts, of which the first times an exponent is exact.
  static constexpr lane_of<V> LN2 = is_single<V> ? 0.693145752f : 0x1.62e42ffp-1;
  static constexpr lane_of<V> LN2_REST = is_single<V> ? 1.42860677e-6f : -4.2009150726810846e-11;
  // From these on, exp(x) overflows, is zero, and is lost beside 1.
  static constexpr lane_of<V> OVERFLOWS = is_single<V> ? 89 : 710, VANISHES = is_single<V> ? -104 : -746;
  static constexpr lane_of<V> IS_LOST = is_single<V> ? -20 : -40;
};

// exp(x) = 2^power * (1 + excess), for x between the bounds above.
template <class V> struct Exponential {
  using F = Format<V>;
  typename F::Bits power;
  V n, excess;  // n is the power as a float

  INLINE explicit Exponential(V x) {
    const V shifted = fma(x, filled<V>(1.4426950408889634), filled<V>(F::ROUNDER));
    n = shifted - F::ROUNDER;
    const V r = fma(n, filled<V>(-F::LN2_REST), fma(n, filled<V>(-F::LN2), x));  // |r| <= ln(2) / 2
    excess = fma(r * r, past_the_tangent(r), r);
    power = bits<typename F::Bits>(shifted) - bits<typename F::Bits>(filled<V>(F::ROUNDER));
  }
  // (exp(r) - 1 - r) / r^2
  INLINE static V past_the_tangent(V r) {
    if constexpr (is_single<V>)
      return polynomial(r, 0.0013946445f, 0.00836658292f, 0.0416662805f, 0.166665435f, 0.5f);
    return polynomial(r, 2.09147553258932e-09, 2.5105312729622103e-08, 2.755727347871858e-07,
                      2.755725517000089e-06, 2.480158732567746e-05, 0.0001984126987500228, 0.0013888888888883711,
                      0.008333333333326084, 0.04166666666666667, 0.1666666666666667, 0.5);
  }
  INLINE static V two_to(typename F::Bits n) { return bits<V>((n + F::BIAS) << F::FRACTION); }
  INLINE V value() const {
#ifdef __AVX512F__
    if constexpr (sizeof(V) == 64 && is_single<V>)
      return __builtin_ia32_scalefps512_mask(excess + 1, n, n, -1, 4);
    if constexpr (sizeof(V) == 64 && !is_single<V>)
      return __builtin_ia32_scalefpd512_mask(excess + 1, n, n, -1, 4);
#endif
    // In two factors, since 2^power may be out of range where the result is not.
    return (excess + 1) * two_to(power >> 1) * two_to(power - (power >> 1));
  }
  INLINE V minus_one() const { return fma(two_to(power), excess, two_to(power) - 1); }  // if 2^power is in range
};

template <class V> INLINE V at_most(V x, f64 bound) { return filled<V>(bound) < x ? filled<V>(bound) : x; }
template <class V> INLINE V at_least(V x, f64 bound) { return filled<V>(bound) > x ? filled<V>(bound) : x; }

// For a function of exp(x) that does not change once that is lost beside 1.
template <class V> INLINE Exponential<V> beside_one(V x) {
  return Exponential<V>(at_least(at_most(x, Format<V>::OVERFLOWS), Format<V>::IS_LOST));
}

template <class V> INLINE V exp(V x) {
  // Arithmetic that underflows is slow, and a masked softmax would do little else.
  const auto vanishes = x < Format<V>::VANISHES;
  const V result = Exponential<V>(at_most(vanishes ? V{} : x, Format<V>::OVERFLOWS)).value();
  return vanishes ? V{} : result;
}

template <class V> INLINE V expm1(V x) {
  const Exponential<V> e = beside_one(x);
  const V half = e.two_to(e.power - 1);  // 2^power may be out of range where the result is not
  return 2 * fma(half, e.excess, half - 0.5f);
}

template <class V> INLINE V tanh(V x) {
  const V t = Exponential<V>(at_most(2 * abs(x), -Format<V>::IS_LOST)).minus_one();
  // Near 1 only the distance from it is rounded, since the slope and log(1 - y * y) are made of that.
  const auto is_near_one = t > 2;
  const V quotient = (is_near_one ? filled<V>(2) : t) / (t + 2);
  return times_sign_of(is_near_one ? 1 - quotient : quotient, x);
}

INLINE f32 sigmoid(f32 x) { return 1 / (1 + exp(-x)); }
INLINE f64 sigmoid(f64 x) { return 1 / (1 + exp(-x)); }
template <class V> INLINE V sigmoid(V x) {
  const Exponential<V> e = beside_one(-x);  // a factor of two moves, since 2^power may be out of range
  return 1 / fma(fma(e.excess, filled<V>(2), filled<V>(2)), e.two_to(e.power - 1), filled<V>(1));
}

// (2 atanh(s) / s - 2) / z, where z = s * s is below 0.0295.
template <class V> INLINE V rest_of_atanh(V z) {
  if constexpr (is_single<V>) return polynomial(z, 0.295842975f, 0.399886698f, 0.666666865f);
  return polynomial(z, 0.14619343453512615, 0.15331487235865734, 0.18182896183483085, 0.2222221103781659,
                    0.28571428626570206, 0.3999999999989819, 0.666666666666667);
}

template <class V> INLINE V log(V x) {
  using F = Format<V>;
  using I = typename F::Bits;
  const I subnormal = x < lane_of<V>(is_single<V> ? 0x1p-126 : 0x1p-1022);
  // x = 2^n * (1 + f), where 1 + f is at least sqrt(1/2) and below sqrt(2).
  const I raw = bits<I>(subnormal ? x * lane_of<V>(1ll << F::FRACTION) : x);
  const I power = (raw - bits<I>(filled<V>(0.7071067811865476))) >> F::FRACTION;
  const V f = bits<V>(raw - (power << F::FRACTION)) - 1;
  const V n = convert<lane_of<V>>(power - (subnormal & F::FRACTION));
  const V s = f / (f + 2), z = s * s;  // log(1 + f) = 2 atanh(s)
  const V rest = fma(s, z * rest_of_atanh(z) - f, f);
  const V result = fma(n, filled<V>(F::LN2), fma(n, filled<V>(F::LN2_REST), rest));
  const lane_of<V> infinity = __builtin_inff();
  const V outside = x == 0 ? filled<V>(-infinity) : filled<V>(__builtin_nanf(""));
  return x > 0 ? (x < infinity ? result : x) : outside;
}

template <class V> INLINE V log1p(V x) {
  const V u = x + 1, lost = (x - (u - 1)) / u;  // what rounding took from the argument
  return log(u) + (lost == lost ? lost : V{});
}

// erf(a) / a, where z = a * a is below 1.
template <class V> INLINE V erf_near_zero(V z) {
  if constexpr (is_single<V>)
    return polynomial(z, 7.8891193e-05f, -0.000802084105f, 0.00518953521f, -0.0268544443f, 0.112836003f,
                      -0.37612626f, 1.12837911f);
  return polynomial(z, -7.795898827002142e-10, 1.3720064546777686e-08, -1.6208483801871705e-07,
                    1.6447424703317362e-06, -1.492473690741966e-05, 0.00012055294904839707,
                    -0.0008548325975389692, 0.0052239776071164225, -0.02686617064323777, 0.11283791670945006,
                    -0.37612638903183543, 1.1283791670955126);
}

// 1 - erf(a), from 1 to where erf(a) rounds to 1.
template <class V> INLINE V erfc_from_one(V a) {
  if constexpr (is_single<V>) {  // the fourth root of its reciprocal grows slowly enough to fit
    const V root = polynomial(a - 1, 0.0111333476f, -0.0338322744f, 0.0792783573f, -0.0100806346f, 0.1540232f,
                              0.306812137f, 0.681000054f, 1.04756236f, 1.58788276f);
    const V square = root * root;
    return 1 / (square * square);
  }
  return Exponential<V>(-a * a).value() *
         polynomial((a - 3) / (a + 3), 1.2801900862962662e-06, 2.023603179641757e-06, -8.008021319412685e-06,
                    -1.284889451252353e-05, 6.406182073530546e-05, 4.525472635483354e-05, -0.0005970623517093284,
                    0.0007077464443901538, 0.004269136347508256, -0.024392499318273194, 0.07166583719774874,
                    -0.15011593650078744, 0.24560380171233195, -0.32623356004303716, 0.17900115118138996);
}

template <class V> INLINE V erf(V x) {
  const V a = at_most(abs(x), is_single<V> ? 4 : 6);
  const V near = a * erf_near_zero(a * a), far = 1 - erfc_from_one(a);
  return times_sign_of(a < 1 ? near : far, x);
}

#if defined(__AVX512F__) && !defined(__clang__)
// A register holds a table of 16 numbers, so each lane can take the polynomial around the nearest of 16 points.
INLINE vec<f32, 16> erf(vec<f32, 16> x) {
  using V = vec<f32, 16>;
  constexpr f32 SPACING = 17. / 64;
  static constexpr V coefficients[] = {
      {0.11092347, 0.07584411, -0.001760157, -0.059521914, -0.06600445, -0.036871657, -0.0050948337,
       0.0109397825, 0.012454155, 0.008070367, 0.003825644, 0.0014267294, 4.324717e-4, 1.0847541e-4,
       2.2766013e-5, 4.0277832e-6},
      {2.9308625e-4, 0.13215715, 0.18242963, 0.13693313, 0.04819226, -0.022102365, -0.048820723, -0.043036554,
       -0.02640045, -0.012559742, -0.0048336787, -0.0015374841, -4.0931161e-4, -9.1948736e-5, -1.752774e-5,
       -2.8468219e-6},
      {-0.3761418, -0.3010407, -0.12353839, 0.053818665, 0.15299192, 0.1629382, 0.1210262, 0.07011049,
       0.033037588, 0.012929856, 0.004253415, 0.0011850437, 2.8107088e-4, 5.6960274e-5, 9.889611e-6,
       1.4741237e-6},
      {2.6688073e-7, -0.2793028, -0.4520433, -0.47649923, -0.38771036, -0.2568258, -0.14182572, -0.066122524,
       -0.02622407, -0.0088903885, -0.0025849596, -6.4614095e-4, -1.390911e-4, -2.5819336e-5, -4.137237e-6,
       -5.7272734e-7},
      {1.1283792, 1.0515083, 0.8509139, 0.5979623, 0.36490288, 0.1933731, 0.08898772, 0.035561446, 0.01234082,
       0.0037189806, 9.732381e-4, 2.211717e-4, 4.3647087e-5, 7.479908e-6, 1.113147e-6, 1.4385472e-7},
      {0, 0.29282326, 0.54752845, 0.740237, 0.8670583, 0.93965334, 0.9757977, 0.9914503, 0.997346, 0.9992774,
       0.9998277, 0.99996406, 0.99999344, 0.999999, 0.9999999, 1},
  };
  const V a = at_most(abs(x), 4), shifted = fma(a, filled<V>(1 / SPACING), filled<V>(Format<V>::ROUNDER));
  const V distance = fma(shifted - Format<V>::ROUNDER, filled<V>(-SPACING), a);
  V result = __builtin_shuffle(coefficients[0], bits<mask<16>>(shifted));
  UNROLL for (int i = 1; i < 6; i++)
    result = fma(result, distance, __builtin_shuffle(coefficients[i], bits<mask<16>>(shifted)));
  return times_sign_of(result, x);
}
#endif

// (sin(r) / r - 1) / z, where z = r * r and r is within pi / 2.
template <class V> INLINE V rest_of_sine(V z) {
  if constexpr (is_single<V>)
    return polynomial(z, -2.40856899e-08f, 2.75367643e-06f, -0.000198410926f, 0.00833333284f, -0.166666672f);
  return polynomial(z, 2.7312868913092307e-15, -7.643957622560617e-13, 1.6058976915095007e-10,
                    -2.505210761086116e-08, 2.7557319219115013e-06, -0.00019841269841254795,
                    0.008333333333333316, -0.16666666666666666);
}

// sin(x + phase * pi), for |x| < 10000.
template <class V> INLINE V shifted_sine(V x, lane_of<V> phase) {
  using F = Format<V>;
  const V shifted = fma(x, filled<V>(0.3183098861837907), filled<V>(phase)) + F::ROUNDER;
  const V turns = phase - (shifted - F::ROUNDER);
  constexpr f64 pi[2][4] = {{0x1.921fb544p+1, 0x1.0b4611a6p-33, 0x1.3198a2ep-68, 0x1.b839a252049c1p-103},
                            {3.140625f, 9.67502594e-4f, 1.50995803e-7f, -3.43024899e-15f}};
  V r = x;
  UNROLL for (f64 part : pi[is_single<V>]) r = fma(turns, filled<V>(part), r);
  const V sign = bits<V>(bits<typename F::Bits>(shifted) << (8 * sizeof(x[0]) - 1));  // of an odd turn
  return times_sign_of(fma(r * r * r, rest_of_sine(r * r), r), sign);
}

template <class V> INLINE bool is_moderate(V x) {
  return fold(abs(x), [](V a, V b) { return maximum(a, b); }) < 10000;
}
template <class V, class F> NOINLINE V by_lane(V x, F function) {
  return build<lanes<V>>(lanes<V>, [&](int l) { return function(x[l]); });
}
template <class V> INLINE V sin(V x) {
  return is_moderate(x) ? shifted_sine(x, 0) : by_lane(x, [](lane_of<V> y) { return sin(y); });
}
template <class V> INLINE V cos(V x) {
  return is_moderate(x) ? shifted_sine(x, 0.5f) : by_lane(x, [](lane_of<V> y) { return cos(y); });
}

// Stores the first n lanes, which are all or else Tail. With AVX2's masks, AMD's processors take some twenty
// times as long as for a plain store.
template <int Tail, class T, class V> INLINE void store_whole_or(T* p, V x, int n) {
  if (n == lanes<V>) return store(p, x);
  if constexpr (sizeof(V) == 64) store(p, x, Tail);
  else __builtin_memcpy(p, &x, Tail * sizeof(T));
}

// Half precision is stored as u16, and computed on as float32.
INLINE f32 from_bfloat16(u16 x) { return bits<f32>(u32(x) << 16); }
template <class V> INLINE auto from_bfloat16(V x) { return bits<vec<f32, lanes<V>>>(convert<u32>(x) << 16); }
// Rounds to the nearest, with ties to even.
template <class U, class F> INLINE F round_lower_half(F x) {
  const U raw = bits<U>(x);
  return bits<F>(x == x ? (raw + 0x7fff + (raw >> 16 & 1)) & 0xffff0000 : U{} + 0x7fc00000);
}
INLINE f32 rounded_to_bfloat16(f32 x) { return round_lower_half<u32>(x); }
template <class V> INLINE V rounded_to_bfloat16(V x) { return round_lower_half<vec<u32, lanes<V>>>(x); }
// Of a number that is already rounded.
INLINE u16 as_bfloat16(f32 x) { return bits<u32>(x) >> 16; }
template <class V> INLINE auto as_bfloat16(V x) { return convert<u16>(bits<vec<u32, lanes<V>>>(x) >> 16); }
template <class F> INLINE auto to_bfloat16(F x) { return as_bfloat16(rounded_to_bfloat16(x)); }

// Multiplying by 2^112 moves the exponent from float16's bias to float32's, subnormals included.
template <class F, class U> INLINE F widen_float16(U x) {
  const U rest = (x & 0x7fff) << 13;
  const U magnitude = rest >= 0x0f800000 ? rest | 0x7f800000 : bits<U>(bits<F>(rest) * 0x1p112f);
  return bits<F>(magnitude | (x & 0x8000) << 16);
}
// Rounds to the nearest, with ties to even. The bounds on `rest` are the bits of 2^16, which overflows,
// and of 2^-14, below which the result is subnormal. Adding 0.5 rounds such a value to a multiple of 2^-24.
template <class U, class F> INLINE U narrow_float16(F x) {
  const U sign = bits<U>(x) >> 16 & 0x8000, rest = bits<U>(x) & 0x7fffffff;
  const U subnormal = bits<U>(bits<F>(rest) + 0.5f) - 0x3f000000;
  const U normal = (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
  const U special = rest > 0x7f800000 ? U{} + 0x7e00 : U{} + 0x7c00;
  return sign | (rest >= 0x47800000 ? special : rest < 0x38800000 ? subnormal : normal);
}
INLINE f32 from_float16(u16 x) { return widen_float16<f32>(u32(x)); }
template <class V> INLINE auto from_float16(V x) {
  return widen_float16<vec<f32, lanes<V>>>(convert<u32>(x));
}
INLINE u16 to_float16(f32 x) { return narrow_float16<u32>(x); }
template <class V> INLINE auto to_float16(V x) { return convert<u16>(narrow_float16<vec<u32, lanes<V>>>(x)); }

}  // namespace nnf
