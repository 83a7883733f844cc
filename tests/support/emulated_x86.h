/* Stands in for the AVX-512 and AVX-VNNI intrinsics on a CPU that has only AVX2. See emulated_x86.py. */
#define SIMDE_NO_INLINE /* or the build would take minutes */
#include <immintrin.h>
#include <stdint.h>
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/maddubs.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/shuffle.h>

#define _mm512_broadcast_i32x4 simde_mm512_broadcast_i32x4
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#undef _mm512_max_ps
#define _mm512_max_ps simde_mm512_max_ps
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_maddubs_epi16 simde_mm512_maddubs_epi16

/* Debian 12's SIMDe lacks these conversions, so they are made of their 256-bit forms. */
#define _mm512_cvtph_ps emulated_cvtph_ps
#define _mm512_cvtepi8_epi16 emulated_cvtepi8_epi16
#define _mm512_cvtepi8_epi32 emulated_cvtepi8_epi32

#define IN_HALVES(Whole, Half, convert, low, high) \
    ((union { Half parts[2]; Whole whole; }){{convert(low), convert(high)}}.whole)

static inline __m512 emulated_cvtph_ps(__m256i x) {
    return IN_HALVES(__m512, __m256, _mm256_cvtph_ps, _mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
}

static inline __m512i emulated_cvtepi8_epi16(__m256i x) {
    return IN_HALVES(__m512i, __m256i, _mm256_cvtepi8_epi16, _mm256_castsi256_si128(x), _mm256_extracti128_si256(x, 1));
}

static inline __m512i emulated_cvtepi8_epi32(__m128i x) {
    return IN_HALVES(__m512i, __m256i, _mm256_cvtepi8_epi32, x, _mm_srli_si128(x, 8));
}

/* These take a 16-bit lane at a time. */
typedef uint16_t EmulatedWords __attribute__((vector_size(64)));
#undef _mm512_mask_blend_epi16
#define _mm512_mask_blend_epi16 emulated_blend
#define _mm512_permutex2var_epi16 emulated_permute
#define _mm512_test_epi16_mask emulated_test
#define _mm512_set1_epi16(value) ((__m512i)((EmulatedWords){0} + (value)))

static __attribute__((noinline, unused)) __m512i emulated_blend(__mmask32 mask, __m512i no, __m512i yes) {
    EmulatedWords out;
    for (int i = 0; i < 32; i++) out[i] = ((EmulatedWords)(mask >> i & 1 ? yes : no))[i];
    return (__m512i)out;
}

static __attribute__((noinline, unused)) __m512i emulated_permute(__m512i low, __m512i indices, __m512i high) {
    EmulatedWords out, at = (EmulatedWords)indices;
    for (int i = 0; i < 32; i++) out[i] = ((EmulatedWords)(at[i] & 32 ? high : low))[at[i] & 31];
    return (__m512i)out;
}

static __attribute__((noinline, unused)) __mmask32 emulated_test(__m512i a, __m512i b) {
    __mmask32 mask = 0;
    for (int i = 0; i < 32; i++) mask |= (__mmask32)(((EmulatedWords)(a & b))[i] != 0) << i;
    return mask;
}
