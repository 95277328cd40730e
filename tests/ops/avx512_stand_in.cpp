// The CPU kernels' unchanged source as it is compiled for AVX-512, with a plain loop in place of
// each instruction, after the operations in Intel's manual. Any processor runs it. With
// IOFM_AVX512_BF16 it takes bfloat16 alone.

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <cmath>
#include <deque>
#include <numeric>
#include <thread>

#undef __SSE2__  // which would bring the real instructions
#define __AVX512F__
#define IOFM_X86
#ifdef IOFM_AVX512_BF16
#define __AVX512BF16__
#define IOFM_ISA avx512_bf16
#else
#define IOFM_ISA avx512
#endif
#define __builtin_cpu_supports(feature) true
#define __builtin_cpu_is(maker) true
#define EACH(count) for (int i = 0; i < count; ++i)

typedef float __m512 __attribute__((vector_size(64)));
typedef uint32_t __m512i __attribute__((vector_size(64)));
typedef uint16_t __m512bh __attribute__((vector_size(64)));
typedef uint16_t __m256i __attribute__((vector_size(32)));
typedef uint16_t __mmask16;
constexpr int _CMP_NLE_UQ = 6;

template <typename V, typename Lane>
static V where(__mmask16 mask, V others, Lane lane) {
  EACH(16) if (mask >> i & 1) others[i] = lane(i);
  return others;
}

template <typename Test>
static __mmask16 mask_of(Test test) {
  __mmask16 mask = 0;
  EACH(16) mask |= test(i) << i;
  return mask;
}

static __m512 _mm512_set1_ps(float x) {
  return where(0xffff, __m512{}, [&](int) { return x; });
}
static __m512 _mm512_maskz_loadu_ps(__mmask16 mask, const float* from) {
  return where(mask, __m512{}, [&](int i) { return from[i]; });
}
static void _mm512_mask_storeu_ps(float* to, __mmask16 mask, __m512 a) {
  EACH(16) if (mask >> i & 1) to[i] = a[i];
}
static __m512 _mm512_maskz_mov_ps(__mmask16 mask, __m512 a) {
  return where(mask, __m512{}, [&](int i) { return a[i]; });
}
static __m512 _mm512_maskz_sub_ps(__mmask16 mask, __m512 a, __m512 b) {
  return _mm512_maskz_mov_ps(mask, a - b);
}
static __m512 _mm512_mask_add_ps(__m512 others, __mmask16 mask, __m512 a, __m512 b) {
  return where(mask, others, [&](int i) { return a[i] + b[i]; });
}
static __m512i _mm512_mask_add_epi32(__m512i others, __mmask16 mask, __m512i a, __m512i b) {
  return where(mask, others, [&](int i) { return a[i] + b[i]; });
}
static __mmask16 _mm512_cmp_ps_mask(__m512 a, __m512 b, int) {
  return mask_of([&](int i) { return !(a[i] <= b[i]); });
}
static __mmask16 _mm512_testn_epi32_mask(__m512i a, __m512i b) {
  return mask_of([&](int i) { return !(a[i] & b[i]); });
}
static __m512i _mm512_mask_compress_epi32(__m512i others, __mmask16 mask, __m512i a) {
  int count = 0;
  EACH(16) if (mask >> i & 1) others[count++] = a[i];
  return others;
}
static __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  EACH(16) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}
static __m512 _mm512_fnmadd_ps(__m512 a, __m512 b, __m512 c) { return _mm512_fmadd_ps(-a, b, c); }

static __m512i _mm512_permutexvar_epi16(__m512i places, __m512i a) {
  __m512bh moved;
  EACH(32) moved[i] = __m512bh(a)[__m512bh(places)[i] % 32];
  return __m512i(moved);
}

// The bfloat16 instructions read and write subnormal numbers as zeros.
static __m512 flushed(__m512i bits) { return __m512(bits & 0x7f800000 ? bits : bits & 0x80000000); }

static __m256i _mm512_cvtneps_pbh(__m512 a) {
  const __m512i bits = __m512i(flushed(__m512i(a)));
  const __m512i rounded = a == a ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000;
  return __builtin_convertvector(rounded >> 16, __m256i);
}
static __m512bh _mm512_cvtne2ps_pbh(__m512 upper, __m512 lower) {
  const __m256i halves[2] = {_mm512_cvtneps_pbh(lower), _mm512_cvtneps_pbh(upper)};
  __m512bh both;
  std::memcpy(&both, halves, sizeof both);
  return both;
}
static __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  sum += flushed(__m512i(a) & 0xffff0000) * flushed(__m512i(b) & 0xffff0000);
  return flushed(__m512i(sum + flushed(__m512i(a) << 16) * flushed(__m512i(b) << 16)));
}

#include "cpu/loops.cpp"
#include "cpu/sums/work.h"

// What this build lacks.
#define NO_LOOPS(Kind, name, isa)                                      \
  template <>                                                          \
  Kind<float> name<Isa::isa, float>() {                                \
    throw std::invalid_argument("the stand-in has no " #isa " loops"); \
  }                                                                    \
  template <>                                                          \
  Kind<double> name<Isa::isa, double>() {                              \
    throw std::invalid_argument("the stand-in has no " #isa " loops"); \
  }
namespace iofm::cpu {
NO_LOOPS(Loops, loops, baseline)
NO_LOOPS(Loops, loops, avx2)
NO_LOOPS(SumLoops, sum_loops, baseline)
NO_LOOPS(SumLoops, sum_loops, avx2)
#ifdef IOFM_AVX512_BF16
NO_LOOPS(Loops, loops, avx512)
#endif
}  // namespace iofm::cpu

#include "cpu/interaction.cpp"
#include "cpu/module.cpp"

#ifdef IOFM_AVX512_BF16
void iofm::bind_sums(pybind11::module_&) {}
#else
#include "cpu/sums/loops.cpp"
#include "cpu/sums/sums.cpp"
#endif
void iofm::bind_optimizers(pybind11::module_&) {}
void iofm::entries::bind_parser(pybind11::module_&) {}
void iofm::entries::bind_encoder(pybind11::module_&) {}
