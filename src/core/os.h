// All that softlane asks of the operating system. No file outside core/os includes a system header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace softlane::os {

/// The file of a shared library, such as "libopenblas.so.0" for "openblas" and 0.
std::string library_file(const std::string& name, int version);

/// Loads a library for good. If it returns null, library_error() says why. The path is UTF-8.
void* load_library(const std::string& path);
std::string library_error();

/// Null if the library has no such symbol.
void* find_symbol(void* library, const std::string& name);

/// The same among the libraries that are loaded already: those that the one at `path` needs, or
/// with no path those of the program. Windows looks in all.
void* find_loaded(const char* path, const std::string& name);

/// Memory that is aligned to a cache line, and in huge pages where that is possible. It may be
/// null.
void* allocate(std::size_t bytes);
void free(void* data);

/// Has the C library give back what it keeps of freed memory.
void trim_heap();

/// The CPUs that affinity and a container's quota allow. On a Mac these are the performance cores.
int usable_cpus();

/// 0 if the system does not say.
std::int64_t last_level_cache_bytes();

struct Processor {
  /// With FMA and F16C.
  bool has_avx2 = false;
  /// With BW, DQ and VL.
  bool has_avx512 = false;
  bool has_vnni = false;
  bool has_neon = false;
  /// Whether it has AVX512_BF16, and multiplies pairs faster with that than floats without. By
  /// their published timings, Intel's cores do not: it takes as long there as two multiply-adds or
  /// more.
  bool has_fast_pairs = false;
  /// Whether it has a unit for matrices in half precision that softlane has no kernel for: Intel's
  /// AMX, or Arm's BF16 or SME.
  bool has_matrix_unit = false;
  /// Whether a core gets so little from memory by itself that a loop with next to no arithmetic
  /// does best to prefetch all its operands, and to store through the caches. That was measured on
  /// Skylake servers, whose core Cascade Lake and Cooper Lake share. Zen 4 is the other way round.
  bool has_slow_misses = false;
  /// Whether such a loop gains from prefetches even where its operands are in L2, as on Intel's
  /// cores.
  bool has_slow_l2 = false;
};

/// What both the CPU and the system support.
const Processor& processor();

/// For processor(), as only the system may ask an Arm core.
bool has_arm_bfloat16();

/// As pthread_atfork, where there is a fork. Any may be null. Returns true, to initialise a
/// constant.
bool at_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

/// Whether the process has forked and not run a new program since. Only Linux can tell.
bool is_forked_without_exec();

}  // namespace softlane::os
