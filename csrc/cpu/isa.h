// The instruction sets that the vector loops are compiled for, and the choice among them.
#pragma once

#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace iofm::cpu {

// CMakeLists.txt compiles the loops with one of these names as IOFM_ISA.
// The last is no choice of its own: avx512 turns to it for bfloat16, where that is quicker.
enum class Isa { baseline, avx2, avx512, avx512_bf16 };

// Those that this machine has, best first.
inline std::vector<std::pair<std::string, Isa>> supported_isas() {
  std::vector<std::pair<std::string, Isa>> found;
#ifdef IOFM_X86
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    found.emplace_back("avx512", Isa::avx512);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi2")) {
    found.emplace_back("avx2", Isa::avx2);
  }
#endif
  found.emplace_back("baseline", Isa::baseline);
  return found;
}

inline Isa isa_named(const std::string& wanted) {
  static const auto supported = supported_isas();
  for (const auto& [name, isa] : supported) {
    if (name == wanted) return isa;
  }
  std::string names;
  for (const auto& [name, isa] : supported) names += " " + name;
  throw std::invalid_argument("IOFM_CPU_ISA is '" + wanted + "'; this CPU has:" + names);
}

// Returns body(isa), with `isa` as a compile-time constant.
template <typename Body>
auto with_isa([[maybe_unused]] Isa isa, Body body) {
#ifdef IOFM_X86
  if (isa == Isa::avx512) return body(std::integral_constant<Isa, Isa::avx512>{});
  if (isa == Isa::avx2) return body(std::integral_constant<Isa, Isa::avx2>{});
#endif
  return body(std::integral_constant<Isa, Isa::baseline>{});
}

}  // namespace iofm::cpu
