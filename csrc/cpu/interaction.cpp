// Chooses the instruction set, shares the tiles among threads, and adds up their gradients.

#include "cpu/interaction.h"

#include <deque>
#include <stdexcept>

#include "cpu/backward_worker.h"
#include "cpu/forward_worker.h"
#include "cpu/parallel.h"

namespace iofm::cpu {

namespace {

template <typename T>
Loops<T> find_loops([[maybe_unused]] DType dtype, const std::string& instruction_set) {
  const Isa named = isa_named(instruction_set);
#ifdef IOFM_AVX512_BF16
  if constexpr (std::is_same_v<T, float>) {
    // Intel's cores take longer for that instruction than for two float32 products.
    const bool quicker = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
    if (dtype == DType::kBFloat16 && named == Isa::avx512 && quicker) {
      return loops<Isa::avx512_bf16, T>();
    }
  }
#endif
  return with_isa(named, [](auto isa) { return loops<isa(), T>(); });
}

// Copies the columns that both matrices have.
template <typename T>
void copy_rows(const T* source, int source_width, int rows, T* target, int target_width) {
  if (source_width == target_width) return void(std::copy_n(source, rows * source_width, target));
  const int columns = std::min(source_width, target_width);
  for (int row = 0; row < rows; ++row) {
    std::copy_n(source + row * source_width, columns, target + row * target_width);
  }
}

template <typename T>
const T* padded(const void* matrix, int rows, int embed, int width, Arena& arena) {
  const T* source = static_cast<const T*>(matrix);
  if (width == embed) return source;
  T* copy = arena.take<T>(rows * width);
  std::fill_n(copy, rows * width, T(0));
  copy_rows(source, embed, rows, copy, width);
  return copy;
}

template <typename T>
Call<T> prepare(const Problem& problem, Plan plan, const Loops<T>& loops, int threads,
                Arena& arena) {
  const int embed = problem.embed, width = round_up(embed, loops.lanes);
  const int units = group_units(problem, threads);
  const T* weight = padded<T>(problem.weight, problem.hidden, embed, width, arena);
  BFloat16* narrow_weight = nullptr;
  if (loops.bfloat16_products) {
    narrow_weight = arena.take<BFloat16>(problem.hidden * width);
    loops.narrow_rows(weight, problem.hidden, width, narrow_weight, width);
  }
  const Network<T> network{embed,
                           width,
                           width % 64 ? width : width + int(64 / sizeof(T)),
                           problem.hidden,
                           round_up(problem.hidden, kPack),
                           units ? kBucketBlockItems : block_items(problem),
                           units ? ceil_div(problem.hidden, units) : 0,
                           units,
                           has_coarse_tables(problem),
                           padded<T>(problem.input_aware, problem.pairs, embed, width, arena),
                           padded<T>(problem.output_aware, problem.pairs, embed, width, arena),
                           weight,
                           narrow_weight,
                           static_cast<const T*>(problem.bias),
                           static_cast<const T*>(problem.projection),
                           T(1 / problem.temperature),
                           T(problem.seed ? problem.keep_scale : 1),
                           problem.drop_threshold,
                           problem.shared_dropout};
  return {problem, loops, network, plan};
}

int64_t share_start(int64_t count, int part, int parts) { return count * part / parts; }

template <typename T>
void run_forward(const Problem& problem, const Outputs& outputs, const std::string& instruction_set,
                 int threads) {
  Arena arena;
  const int useful = useful_threads(problem, threads);
  const Loops<T> loops = find_loops<T>(problem.dtype, instruction_set);
  const Plan plan = choose_plan<T>(problem, loops, useful, arena);
  const Call<T> call = prepare<T>(problem, plan, loops, useful, arena);
  if (outputs.state) *State<T>(outputs.state, problem).plan = plan;
  const int parts = int(std::min<int64_t>(useful, call.tiles()));
  std::deque<ForwardWorker<T>> workers;
  for (int part = 0; part < parts; ++part) workers.emplace_back(call, outputs, arena);
  run_parts(parts, threads, [&](int part) {
    const int64_t end = share_start(call.tiles(), part + 1, parts);
    for (int64_t tile = share_start(call.tiles(), part, parts); tile < end; ++tile) {
      workers[part].run(tile);
    }
  });
}

// Adds up one share of the workers' sums, in the workers' order, into the parameters' gradients.
template <typename T>
void finish_parameters(const Call<T>& call, const std::deque<BackwardWorker<T>>& workers, int part,
                       const Gradients& gradients) {
  const Network<T>& network = call.network;
  const int parts = int(workers.size()), embed = network.embed, width = network.width;
  const auto total = [&](T* Workspace<T>::* sums, int offset, int count) {
    T* first = workers[0].sums().*sums + offset;
    for (int other = 1; other < parts; ++other) {
      call.loops.add(first, workers[other].sums().*sums + offset, count);
    }
    return first;
  };
  const int pair = share_start(call.problem.pairs, part, parts);
  const int pairs = share_start(call.problem.pairs, part + 1, parts) - pair;
  copy_rows(total(&Workspace<T>::grad_input_aware, pair * width, pairs * width), width, pairs,
            static_cast<T*>(gradients.input_aware) + pair * embed, embed);
  copy_rows(total(&Workspace<T>::grad_output_aware, pair * width, pairs * width), width, pairs,
            static_cast<T*>(gradients.output_aware) + pair * embed, embed);
  // dW = h G, db = h c and dh = W . G + b c.
  const int end_unit = share_start(network.hidden, part + 1, parts);
  for (int unit = share_start(network.hidden, part, parts); unit < end_unit; ++unit) {
    double gated_ones = 0;
    for (const auto& worker : workers) gated_ones += worker.sums().gated_ones[unit];
    const T dot =
        call.loops.scale_and_dot(static_cast<T*>(gradients.weight) + unit * embed,
                                 total(&Workspace<T>::gated_inputs, unit * network.stride, width),
                                 network.projection[unit], network.weight + unit * width, embed);
    static_cast<T*>(gradients.bias)[unit] = network.projection[unit] * gated_ones;
    static_cast<T*>(gradients.projection)[unit] = dot + network.bias[unit] * gated_ones;
  }
}

template <typename T>
int64_t run_backward(const Problem& problem, void* memory, const void* grad_scores,
                     int64_t* table_rows, const Gradients& gradients,
                     const std::string& instruction_set, int threads) {
  Arena arena;
  const State<T> state(memory, problem);
  if (state.plan->tile_samples < 1) throw std::invalid_argument("state was not written by forward");
  const int useful = useful_threads(problem, threads);
  const Call<T> call = prepare<T>(problem, *state.plan,
                                  find_loops<T>(problem.dtype, instruction_set), useful, arena);
  const int parts = int(std::min<int64_t>(useful, call.tiles()));
  std::deque<BackwardWorker<T>> workers;
  for (int part = 0; part < parts; ++part) {
    workers.emplace_back(call, state, static_cast<const T*>(grad_scores), arena);
  }
  char* grad_rows = static_cast<char*>(gradients.embeddings);
  const auto first_tile = [&](int part) { return share_start(call.tiles(), part, parts); };
  const auto first_row = [&](int part) {
    return first_tile(part) * call.plan.tile_samples * problem.fields;
  };
  std::vector<int64_t> row_counts(parts);
  run_parts(parts, threads, [&](int part) {
    row_counts[part] = workers[part].run(first_tile(part), first_tile(part + 1),
                                         grad_rows + first_row(part) * call.row_bytes(),
                                         table_rows ? table_rows + first_row(part) : nullptr);
  });
  run_parts(parts, threads, [&](int part) { finish_parameters(call, workers, part, gradients); });

  int64_t rows = 0;
  for (int part = 0; part < parts; rows += row_counts[part++]) {
    if (rows == first_row(part)) continue;  // else merged table rows left a gap to close
    std::memmove(table_rows + rows, table_rows + first_row(part),
                 row_counts[part] * sizeof(int64_t));
    std::memmove(grad_rows + rows * call.row_bytes(),
                 grad_rows + first_row(part) * call.row_bytes(),
                 row_counts[part] * call.row_bytes());
  }
  return rows;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& supported : supported_isas()) names.push_back(supported.first);
  return names;
}

void forward(const Problem& problem, const Outputs& outputs, const std::string& instruction_set,
             int threads) {
  const auto run = problem.dtype == DType::kFloat64 ? run_forward<double> : run_forward<float>;
  run(problem, outputs, instruction_set, threads);
}

int64_t backward(const Problem& problem, void* state, const void* grad_scores, int64_t* table_rows,
                 const Gradients& gradients, const std::string& instruction_set, int threads) {
  const auto run = problem.dtype == DType::kFloat64 ? run_backward<double> : run_backward<float>;
  return run(problem, state, grad_scores, table_rows, gradients, instruction_set, threads);
}

}  // namespace iofm::cpu
