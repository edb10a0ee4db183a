// The floating-point mode that the kernels run in.
#pragma once

#include <cstdint>

#if !defined(__x86_64__) && !defined(__aarch64__)
#include <cfenv>
#endif

namespace softlane::cpu {

/// While it lives: round to nearest, no traps, and subnormals flushed to zero, as they cost some
/// processors a hundred cycles each. The thread's mode and exception flags are then put back.
class KernelFloatMode {
 public:
  KernelFloatMode();
  ~KernelFloatMode();
  KernelFloatMode(const KernelFloatMode&) = delete;
  KernelFloatMode& operator=(const KernelFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  std::uint32_t saved_;
#elif defined(__aarch64__)
  std::uint64_t control_ = 0;
  std::uint64_t status_ = 0;
#else
  std::fenv_t saved_{};
#endif
};

}  // namespace softlane::cpu
