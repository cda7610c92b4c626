// Vectors for x86-64, and the float tile that matmuls and attention share.
//
// A row's arithmetic never depends on the rows beside it. So every multiply-add is spelt out, and
// the compiler is told to fuse none by itself.
#pragma once

#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512BW__)
#define X86(name) _mm512_##name
typedef __m512i Register;
enum {
    LANES = 16,
    FLOAT_TILE = 8,
    INTEGER_TILE = 6
}; // a tile's rows, so that its sums fit registers
#else
#define X86(name) _mm256_##name
typedef __m256i Register;
enum { LANES = 8, FLOAT_TILE = 6, INTEGER_TILE = 4 };
#endif

#if defined(__AVX512BW__) ? defined(__AVX512VNNI__) : defined(__AVXVNNI__)
#define HAS_VNNI 1
#else
#define HAS_VNNI 0
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")
#define EACH_SUM(rows, width)                                                                      \
    UNROLLED for (int row = 0; row < (rows); row++) UNROLLED                                       \
        for (int v = 0; v < (width); v++)
#define LOG2_E 1.44269504f

enum { CACHE_LINE = 64 };

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t parts_of(int64_t count, int64_t size) { return (count + size - 1) / size; }
INLINE int64_t round_up(int64_t count, int64_t size) { return parts_of(count, size) * size; }

INLINE Floats splat(float value) { return X86(set1_ps)(value); }
INLINE Ints splat_int(int32_t value) { return (Ints)X86(set1_epi32)(value); }
INLINE Floats fused(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Both give `b` if it is NaN.
INLINE Floats greater(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Floats lesser(Floats a, Floats b) { return X86(min_ps)(a, b); }

INLINE Floats where(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

INLINE bool any_lane(Ints x) {
#if defined(__AVX512BW__)
    return _mm512_test_epi32_mask((Register)x, (Register)x);
#else
    return !_mm256_testz_si256((Register)x, (Register)x);
#endif
}

INLINE Ints first_lanes(int64_t count) {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    Ints lanes;
    memcpy(&lanes, numbers, sizeof lanes);
    return lanes < splat_int(least(count, LANES));
}

// `count` is how many floats there are from here on. Lanes past them are 0.
INLINE Floats load(const float *source, int64_t count) {
    if (count >= LANES) return X86(loadu_ps)(source);
#if defined(__AVX512BW__)
    return _mm512_maskz_loadu_ps((1 << most(count, 0)) - 1, source);
#else
    return _mm256_maskload_ps(source, (Register)first_lanes(count));
#endif
}

INLINE void store(float *target, Floats x, int64_t count) {
    if (count >= LANES) return X86(storeu_ps)(target, x);
#if defined(__AVX512BW__)
    _mm512_mask_storeu_ps(target, (1 << most(count, 0)) - 1, x);
#else
    _mm256_maskstore_ps(target, (Register)first_lanes(count), x);
#endif
}

INLINE void store_as_bytes(int8_t *target, Ints x) {
#if defined(__AVX512BW__)
    _mm_storeu_si128((__m128i *)target, _mm512_cvtsepi32_epi8((Register)x));
#else
    __m128i low = _mm256_castsi256_si128((Register)x);
    __m128i halves = _mm_packs_epi32(low, _mm256_extracti128_si256((Register)x, 1));
    _mm_storel_epi64((__m128i *)target, _mm_packs_epi16(halves, halves));
#endif
}

INLINE float sum_of(Floats x) {
    float sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += x[lane];
    return sum;
}

INLINE int32_t sum_of_ints(Ints x) {
    int32_t sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += x[lane];
    return sum;
}

INLINE int32_t greatest_of(Ints x) {
    int32_t greatest = INT32_MIN;
    for (int lane = 0; lane < LANES; lane++) greatest = x[lane] > greatest ? x[lane] : greatest;
    return greatest;
}

// 2 to the power of x, to within 2e-7. It is exactly 1 at 0, and 0 from -127 down. NaN stays NaN.
INLINE Floats power_of_two(Floats x) {
    const float rounder = 0x1.8p23f; // adding this leaves the nearest integer in the lowest bits
    x = lesser(splat(127), greater(splat(-127), x));
    Floats rounded = x + rounder, rest = x - (rounded - rounder), series = splat(1.5403530e-4f);
    const float terms[] = {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, .24022651f, .69314718f, 1};
    UNROLLED for (int index = 0; index < 6; index++)
        series = fused(series, rest, splat(terms[index]));
    return series * (Floats)X86(slli_epi32)((Register)((Ints)rounded + 127), 23);
}

// To each lane of `sums`, adds its four unsigned weights times its four signed inputs. Without VNNI
// a pair's sum must fit 16 bits, so no weight may pass 128.
INLINE Ints dot_unsigned(Ints sums, Ints weights, Ints inputs) {
    // In assembly, since GCC 12 copies the sums around its intrinsic.
#if HAS_VNNI && defined(__AVX512BW__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
    return sums;
#elif HAS_VNNI
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(inputs));
    return sums;
#else
    Register pairs = X86(maddubs_epi16)((Register)weights, (Register)inputs);
    return sums + (Ints)X86(madd_epi16)(pairs, X86(set1_epi16)(1));
#endif
}

// What is added to an 8-bit weight and to a 4-bit one when it is packed.
enum { BYTE_OFFSET = HAS_VNNI ? 128 : 0, NIBBLE_OFFSET = 8 };

// The same for packed 8-bit weights. Without VNNI they are signed, and give the inputs their signs.
INLINE Ints dot_bytes(Ints sums, Ints weights, Ints inputs) {
    if (HAS_VNNI) return dot_unsigned(sums, weights, inputs);
    Register ours = (Register)weights, theirs = (Register)inputs;
#if defined(__AVX512BW__)
    theirs = _mm512_mask_sub_epi8(theirs, _mm512_movepi8_mask(ours), (Register){0}, theirs);
#else
    theirs = _mm256_sign_epi8(theirs, ours);
#endif
    return dot_unsigned(sums, (Ints)X86(abs_epi8)(ours), (Ints)theirs);
}

// Asks for the memory of some vectors, `ahead` bytes after `place`. It need not exist.
INLINE void prefetch(const void *place, int ahead, int vectors) {
    UNROLLED for (int at = 0; at < vectors * 4 * LANES; at += CACHE_LINE)
        __builtin_prefetch((const char *)place + ahead + at);
}

// Floats at any spacing: the one at (row, k) is data[row * row_step + k * step].
typedef struct {
    const float *data;
    int64_t row_step, step;
} Strided;

enum Start { FROM_ZERO, FROM_SUMS };

// sums[row] += a(row, k) * b[k] for each k in order, where both have `width` vectors to a row.
// Unless `ahead` is 0, memory is asked for that many bytes ahead of `b`.
INLINE void float_tile(int rows, int width, Strided a, const Floats *b, int64_t count, int ahead,
                       enum Start start, Floats *sums) {
    Floats own[FLOAT_TILE][2];
    EACH_SUM (rows, width) own[row][v] = start == FROM_SUMS ? sums[row * width + v] : splat(0);
    for (; count > 0; count--, a.data += a.step, b += width) {
        if (ahead) prefetch(b, ahead, width);
        EACH_SUM (rows, width)
            own[row][v] = fused(splat(a.data[row * a.row_step]), b[v], own[row][v]);
    }
    EACH_SUM (rows, width) sums[row * width + v] = own[row][v];
}

// Calls `tile` with `rows` as a constant, so that its loops unroll.
#define ROWS_CASE(count, limit, tile, ...)                                                         \
    case count:                                                                                    \
        if (count <= limit) tile(count <= limit ? count : 1, __VA_ARGS__);                         \
        break
#define WITH_ROWS(rows, ...)                                                                       \
    switch (rows) {                                                                                \
        ROWS_CASE(1, __VA_ARGS__);                                                                 \
        ROWS_CASE(2, __VA_ARGS__);                                                                 \
        ROWS_CASE(3, __VA_ARGS__);                                                                 \
        ROWS_CASE(4, __VA_ARGS__);                                                                 \
        ROWS_CASE(5, __VA_ARGS__);                                                                 \
        ROWS_CASE(6, __VA_ARGS__);                                                                 \
        ROWS_CASE(7, __VA_ARGS__);                                                                 \
        ROWS_CASE(8, __VA_ARGS__);                                                                 \
    }
