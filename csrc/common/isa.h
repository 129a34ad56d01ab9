// The run-time choice of instruction set. Each family's cpu.cpp is compiled once for each.
#pragma once

#include <type_traits>

namespace specops {

enum class Isa { sse2, avx2, avx512, neon };

// The best one that this CPU has, unless SPECOPS_ISA or specops_force_isa chose another.
Isa active_isa();

// Whether a stream of weights should be prefetched into the first-level cache, and not the second.
bool streams_to_first_level();

// Whether the AVX-512 kernels should multiply bfloat16 in pairs.
bool has_fast_pairs();

// Whether the CPU has a dot product of bytes: AVX-512's VNNI, or NEON's.
bool has_byte_dots();

// Calls `kernel` with the active instruction set as a compile-time constant.
template <class Kernel>
void with_isa(Kernel kernel) {
  switch (active_isa()) {
#if defined(SPECOPS_ONLY_ISA)
    default:
      return kernel(std::integral_constant<Isa, Isa::SPECOPS_ONLY_ISA>());
#elif defined(__x86_64__)
    case Isa::avx512:
      return kernel(std::integral_constant<Isa, Isa::avx512>());
#ifndef SPECOPS_EMULATE_AVX512  // the sanitized build has no SSE2
    case Isa::sse2:
      return kernel(std::integral_constant<Isa, Isa::sse2>());
#endif
    default:
      return kernel(std::integral_constant<Isa, Isa::avx2>());
#else
    default:
      return kernel(std::integral_constant<Isa, Isa::neon>());
#endif
  }
}

}  // namespace specops
