#include "common/isa.h"

#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "common/refusal.h"

namespace specops {
namespace {

constexpr const char* kNames[] = {"sse2", "avx2", "avx512", "neon"};
constexpr int kIsaCount = 4;

bool supported(Isa isa) {
#ifdef SPECOPS_ONLY_ISA
  if (isa != Isa::SPECOPS_ONLY_ISA) return false;
#endif
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#ifdef SPECOPS_EMULATE_AVX512
  const bool avx512 = avx2;
#else
  const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
#endif
  return isa == Isa::sse2 || (isa == Isa::avx2 && avx2) || (isa == Isa::avx512 && avx512);
#else
  return isa == Isa::neon;
#endif
}

// The named instruction set, the best for an empty name, or -1 if this CPU has no such one.
int find(const std::string& name) {
  for (int isa = kIsaCount - 1; isa >= 0; --isa) {
    if (supported(Isa(isa)) && (name.empty() || name == kNames[isa])) return isa;
  }
  return -1;
}

std::atomic<int> chosen{-1};
std::atomic<bool> allows_byte_dots{true};

// The choices that depend on this were timed on Zen 5, and not on Intel's cores.
bool is_amd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace

bool streams_to_first_level() { return is_amd(); }

bool has_fast_pairs() {
#if defined(SPECOPS_EMULATE_AVX512)
  return true;
#elif defined(__x86_64__)
  return __builtin_cpu_supports("avx512bf16") && is_amd();
#else
  return false;
#endif
}

bool has_byte_dots() {
#if defined(__x86_64__)
  return allows_byte_dots && __builtin_cpu_supports("avx512vnni");
#elif defined(__ARM_FEATURE_DOTPROD)
  return allows_byte_dots;
#elif defined(__linux__)
  return allows_byte_dots && getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

Isa active_isa() {
  if (chosen < 0) {
    const char* variable = std::getenv("SPECOPS_ISA");
    const std::string name = variable ? variable : "";
    if (find("") < 0) throw_invalid_argument("specops: this build is for another CPU. Rebuild it here");
    if (find(name) < 0) {
      std::string known;
      for (const char* other : kNames) known += find(other) < 0 ? "" : std::string(" ") + other;
      throw_invalid_argument("specops: SPECOPS_ISA must be one that this CPU and build have (" + known.substr(1) +
                             "), got '" + name + "'");
    }
    chosen = find(name);
  }
  return Isa(chosen.load());
}

}  // namespace specops

#pragma GCC visibility push(default)

// False, and no change, if this CPU lacks the instruction set.
extern "C" bool specops_force_isa(const char* name) {
  const int isa = specops::find(name);
  if (isa >= 0) specops::chosen = isa;
  return isa >= 0;
}

// So that the tests reach the kernels for CPUs that have none.
extern "C" void specops_allow_byte_dots(bool allowed) { specops::allows_byte_dots = allowed; }

// Null if SPECOPS_ISA is invalid.
extern "C" const char* specops_active_isa() {
  try {
    return specops::kNames[int(specops::active_isa())];
  } catch (const std::invalid_argument&) {
    return nullptr;
  }
}

#pragma GCC visibility pop
