// The arguments of the interaction as pointers and sizes; iofm_ext/ops/problem.py is the Python
// side. Every array is contiguous and 16-byte aligned. B >= 1 samples, m >= 2 fields,
// l = m(m-1)/2 pairs, embedding size k, attention size t.
#pragma once

#include <cstdint>

namespace iofm {

// Sums are kept in the accumulation type: double for kFloat64, float for the others.
enum class DType : int { kFloat32, kFloat64, kBFloat16, kFloat16 };

struct Problem {
  DType dtype;
  int64_t batch;       // B
  int fields;          // m
  int pairs;           // l
  int embed;           // k
  int hidden;          // t
  int64_t table_rows;  // N, in the table form

  const void* embeddings;    // [B, m, k], or the table [N, k] when there is an index
  const int64_t* index;      // [B, m] or null; negative is absent, N or more makes the score NaN
  const void* values;        // [B, m] or null, table form only; 0 is absent
  const uint8_t* mask;       // [B, m] or null, dense form only; 0 is absent
  const void* input_aware;   // [l, k]
  const void* output_aware;  // [l, k]
  const void* weight;        // [t, k]
  const void* bias;          // [t]
  const void* projection;    // [t]
  const int64_t* seed;       // [1] on the device, or null for no dropout

  double temperature;
  double keep_scale;        // 1 / (1 - rate)
  uint32_t drop_threshold;  // see dropout.h
  bool shared_dropout;
};

struct Outputs {
  void* scores;       // y [B]
  void* attention;    // a [B, l] in the accumulation type, or null; 0 at dead pairs
  void* pair_scores;  // s, likewise
  void* state;        // for backward, in the kernel's own layout; null when none will follow
  void* masses;       // GPUs only, or null: [2, B], the highest z and the sum of exp(z - highest)
};

struct Gradients {
  void* embeddings;    // [B, m, k]; in the table form, of the rows that were read
  void* input_aware;   // [l, k]
  void* output_aware;  // [l, k]
  void* weight;        // [t, k]
  void* bias;          // [t]
  void* projection;    // [t]
};

}  // namespace iofm
