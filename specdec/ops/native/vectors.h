// Number types, and the widest vector of floats that the chosen instruction set has.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 32")

using Index = int64_t;
enum Type : Index { FLOAT32, BFLOAT16, FLOAT16, INT8 };
struct BFloat16 { uint16_t bits; };
struct Float16 { uint16_t bits; };

#if defined(__AVX512F__)
constexpr int WIDTH = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr int WIDTH = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int WIDTH = 4, REGISTERS = 32;
#else
constexpr int WIDTH = 4, REGISTERS = 16;
#endif
constexpr int CACHE_LINE = 64;

typedef float Floats __attribute__((vector_size(4 * WIDTH)));
typedef uint32_t Words __attribute__((vector_size(4 * WIDTH)));
typedef float FourFloats __attribute__((vector_size(16)));

constexpr Index divide_up(Index size, Index step) { return (size + step - 1) / step; }
constexpr Index round_up(Index size, Index step) { return divide_up(size, step) * step; }

template <class To>
INLINE To read(const void* from) {
    To to;
    std::memcpy(&to, from, sizeof to);
    return to;
}

template <class To, class From>
INLINE To bits_as(From from) { return read<To>(&from); }

INLINE float widen(float x) { return x; }
INLINE float widen(int8_t x) { return x; }
INLINE float widen(BFloat16 x) { return bits_as<float>(uint32_t(x.bits) << 16); }
// Only weights are float16, so infinities need no care.
INLINE float widen(Float16 x) {
    return bits_as<float>(uint32_t(x.bits & 0x8000) << 16 | uint32_t(x.bits & 0x7fff) << 13) * 0x1p112f;
}

INLINE void narrow(float x, float& to) { to = x; }
INLINE void narrow(float x, BFloat16& to) {
    uint32_t bits = bits_as<uint32_t>(x);
    to.bits = x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // A tie goes to the even neighbour.
}

template <class T>
INLINE Floats load(const T* from) {
    Floats x;
    UNROLLED for (int i = 0; i < WIDTH; i++) x[i] = widen(from[i]);
    return x;
}
INLINE Floats load(const float* from) { return read<Floats>(from); }
#if defined(__AVX512F__)
INLINE Floats load(const BFloat16* p) { return Floats(_mm512_slli_epi32(_mm512_cvtepu16_epi32(read<__m256i>(p)), 16)); }
INLINE Floats load(const Float16* p) { return _mm512_cvtph_ps(read<__m256i>(p)); }
INLINE Floats load(const int8_t* p) { return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read<__m128i>(p))); }
#elif defined(__AVX2__)
INLINE Floats load(const BFloat16* p) { return Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(read<__m128i>(p)), 16)); }
INLINE Floats load(const Float16* p) { return _mm256_cvtph_ps(read<__m128i>(p)); }
INLINE Floats load(const int8_t* p) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))));
}
#else
INLINE Floats load(const BFloat16* p) {
    typedef uint16_t Halves __attribute__((vector_size(2 * WIDTH)));
    return Floats(__builtin_convertvector(read<Halves>(p), Words) << 16);
}
#endif

INLINE void store(Floats x, float* to) { std::memcpy(to, &x, sizeof x); }
INLINE void store(Floats x, BFloat16* to) {
#if defined(__AVX512BF16__)
    auto halves = _mm512_cvtneps_pbh(x);
    std::memcpy(to, &halves, sizeof halves);
#else
    UNROLLED for (int i = 0; i < WIDTH; i++) narrow(x[i], to[i]);
#endif
}

// Makes the compiler hold `x` in a register here, and not in memory.
INLINE Floats in_register(Floats x) {
#if defined(__AVX2__)
    asm volatile("" : "+v"(x));
#endif
    return x;
}

// Copies `count` numbers, and then writes zeros up to `padded`.
template <class T>
INLINE void copy_padded(const T* from, T* to, Index count, Index padded) {
    std::fill(std::copy_n(from, count, to), to + padded, T{});
}

// Converts `count` numbers, and then writes zeros up to `padded`.
template <class From, class To>
INLINE void convert(const From* from, To* to, Index count, Index padded = 0) {
    Index i = 0;
    for (; i + WIDTH <= count; i += WIDTH) store(load(from + i), to + i);
    for (; i < count; i++) narrow(widen(from[i]), to[i]);
    for (; i < padded; i++) to[i] = To{};
}

// The total of each of four vectors. Each is added up in the same order, whichever of the four it is.
INLINE FourFloats totals(Floats a, Floats b, Floats c, Floats d) {
#if defined(__AVX512F__)
    __m512 ab = _mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b);
    __m512 cd = _mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d);
    __m512 all = _mm512_shuffle_ps(ab, cd, 0x44) + _mm512_shuffle_ps(ab, cd, 0xee);
    __m256 half = _mm512_castps512_ps256(all) + _mm512_extractf32x8_ps(all, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
#elif defined(__AVX2__)
    __m256 ab = _mm256_unpacklo_ps(a, b) + _mm256_unpackhi_ps(a, b);
    __m256 cd = _mm256_unpacklo_ps(c, d) + _mm256_unpackhi_ps(c, d);
    __m256 all = _mm256_shuffle_ps(ab, cd, 0x44) + _mm256_shuffle_ps(ab, cd, 0xee);
    return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
#else
    auto total = [](Floats x) { return (x[0] + x[1]) + (x[2] + x[3]); };
    return FourFloats{total(a), total(b), total(c), total(d)};
#endif
}

// Unlike the library's, this exponential can be vectorised. It is exactly 0 for very negative arguments.
INLINE float exponential(float x) {
    float inside = x < -87.0f ? -87.0f : x > 87.0f ? 87.0f : x;
    float shifted = inside * 1.44269504f + 0x1.8p23f, power = shifted - 0x1.8p23f;
    float r = inside - power * 0.693359375f + power * 2.12194440e-4f;
    float series = 1 + r * (1 + r * (0.5f + r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f))))));
    return x < -87.0f ? 0.0f : series * bits_as<float>((bits_as<uint32_t>(shifted) + 127) << 23);
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// Asks for memory ahead of its use, a little in each turn of a loop, so that reading overlaps the arithmetic.
struct Prefetcher {
    const char* at;
    Index step;

    // Covers `bytes` from `start` in this many `touches`.
    Prefetcher(const void* start, Index bytes, Index touches)
        : at(static_cast<const char*>(start)), step(divide_up(bytes, touches)) {}

    template <int TIMES>
    INLINE void touch() {
        UNROLLED for (int i = 0; i < TIMES; i++, at += step) __builtin_prefetch(at, 0, 2);
    }
};
