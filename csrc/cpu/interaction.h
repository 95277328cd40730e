// The fused interaction on a CPU, for float32 and float64. The dense form also takes bfloat16, as
// the type of the embeddings and their gradient alone: all other numbers are then float32.
#pragma once

#include <string>
#include <vector>

#include "problem.h"

namespace iofm::cpu {

// Those that this machine has, best first.
std::vector<std::string> instruction_sets();

void forward(const Problem& problem, const Outputs& outputs, const std::string& instruction_set,
             int threads);

// In the table form, gradients.embeddings gets one row for each entry written to `table_rows`
// (room for B m), and their number is returned. A table row may be named more than once.
int64_t backward(const Problem& problem, void* state, const void* grad_scores, int64_t* table_rows,
                 const Gradients& gradients, const std::string& instruction_set, int threads);

}  // namespace iofm::cpu
