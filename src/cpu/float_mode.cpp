#include "cpu/float_mode.h"

namespace softlane::cpu {

#if defined(__x86_64__)

KernelFloatMode::KernelFloatMode() : saved_(__builtin_ia32_stmxcsr()) {
  constexpr std::uint32_t kFlushAndMaskAll = 0x9fc0;
  constexpr std::uint32_t kFlags = 0x3f;  // Clearing these would only make the switch slower.
  __builtin_ia32_ldmxcsr(kFlushAndMaskAll | (saved_ & kFlags));
}

KernelFloatMode::~KernelFloatMode() { __builtin_ia32_ldmxcsr(saved_); }

#elif defined(__aarch64__)

KernelFloatMode::KernelFloatMode() {
  constexpr std::uint64_t kFlushToZero = 1U << 24U;
  asm volatile("mrs %0, fpcr\n\tmrs %1, fpsr" : "=r"(control_), "=r"(status_));
  asm volatile("msr fpcr, %0" : : "r"(kFlushToZero) : "memory");
}

KernelFloatMode::~KernelFloatMode() {
  asm volatile("msr fpcr, %0\n\tmsr fpsr, %1" : : "r"(control_), "r"(status_) : "memory");
}

#else

KernelFloatMode::KernelFloatMode() {
  std::feholdexcept(&saved_);
  std::fesetround(FE_TONEAREST);
}

KernelFloatMode::~KernelFloatMode() { std::fesetenv(&saved_); }

#endif

}  // namespace softlane::cpu
