// The GPU's primitives. No other file names a CUDA built-in, so that the tests can run the kernels
// on the host by putting a header of their own in the place of this one.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "core/convert.h"
#include "cuda/arguments.h"
#include "cuda/kernels/raw.h"

#define SOFTLANE_UNROLL _Pragma("unroll")
#define SOFTLANE_NO_UNROLL _Pragma("unroll 1")

namespace softlane::cuda::device {

template <class K>
__global__ __launch_bounds__(kMostThreads, K::kBlocksPerMultiprocessor) void kernel(
    const __grid_constant__ typename K::Arguments arguments) {
  K::run(arguments);
}

/// The kernel that calls K::run on every thread.
template <class K>
const void* entry() {
  return reinterpret_cast<const void*>(&kernel<K>);
}

SOFTLANE_INLINE int thread_index() { return static_cast<int>(threadIdx.x); }
SOFTLANE_INLINE int block_threads() { return static_cast<int>(blockDim.x); }
SOFTLANE_INLINE int block_index() { return static_cast<int>(blockIdx.x); }
SOFTLANE_INLINE int grid_blocks() { return static_cast<int>(gridDim.x); }

// Every thread of the warp, block or cluster must reach each of these.

/// The `value` of the lane whose number differs from this one's in the bits `lanes`.
template <class T>
SOFTLANE_INLINE T shuffle_xor(const T& value, int lanes) {
  struct Words {
    std::uint32_t word[sizeof(T) / 4];
  };
  auto words = core::bits_as<Words>(value);
  SOFTLANE_UNROLL
  for (std::uint32_t& word : words.word) word = __shfl_xor_sync(~0U, word, lanes);
  return core::bits_as<T>(words);
}

SOFTLANE_INLINE void sync_warp() { __syncwarp(); }
SOFTLANE_INLINE void sync_block() { __syncthreads(); }

SOFTLANE_INLINE void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory");
#endif
}

/// Waits for the cluster without ordering memory, so that a block need not see its stores out.
SOFTLANE_INLINE void meet_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive.relaxed;\n\tbarrier.cluster.wait;" ::: "memory");
#endif
}

// An address must be aligned as T is. Shared memory is addressed in bytes from its start.

/// The compiler moves its own vector type in one instruction, but may take a struct apart.
template <class T>
using Moved = std::conditional_t<std::is_same_v<T, Raw>, uint4, T>;

template <class T>
SOFTLANE_INLINE T load_global(const void* from) {
  __builtin_assume(__isGlobal(from));
  const Moved<T> value = *static_cast<const Moved<T>*>(from);
  return core::bits_as<T>(value);
}

template <class T>
SOFTLANE_INLINE void store_global(void* to, const T& value) {
  __builtin_assume(__isGlobal(to));
  if constexpr (std::is_same_v<T, Raw>) {
    // Left to itself, the compiler joins this with a neighbouring branch's narrow stores.
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                 "r"(value.word[0]), "r"(value.word[1]), "r"(value.word[2]), "r"(value.word[3])
                 : "memory");
  } else {
    *static_cast<T*>(to) = value;
  }
}

SOFTLANE_INLINE std::byte* shared_memory(int offset) {
  extern __shared__ uint4 shared[];
  return reinterpret_cast<std::byte*>(shared) + offset;
}

template <class T>
SOFTLANE_INLINE T load_shared(int offset) {
  const Moved<T> value = *reinterpret_cast<const Moved<T>*>(shared_memory(offset));
  return core::bits_as<T>(value);
}

template <class T>
SOFTLANE_INLINE void store_shared(int offset, const T& value) {
  *reinterpret_cast<Moved<T>*>(shared_memory(offset)) = core::bits_as<Moved<T>>(value);
}

/// From the shared memory of the block that has `rank` in this cluster.
template <class T>
SOFTLANE_INLINE T load_cluster([[maybe_unused]] int rank, int offset) {
#if __CUDA_ARCH__ >= 900
  return *static_cast<const T*>(__cluster_map_shared_rank(shared_memory(offset), rank));
#else
  return load_shared<T>(offset);
#endif
}

/// Starts to copy one pack to shared memory. It takes no register, so any number can be in flight.
SOFTLANE_INLINE void copy_pack(int offset, const void* from) {
  const auto to = static_cast<unsigned>(__cvta_generic_to_shared(shared_memory(offset)));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to),
               "l"(__cvta_generic_to_global(from))
               : "memory");
}

/// Waits for this thread's copies.
SOFTLANE_INLINE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Whether this thread was the one to change `*word` from `expected` to `desired`.
SOFTLANE_INLINE bool claim(std::uint32_t* word, std::uint32_t expected, std::uint32_t desired) {
  return atomicCAS(word, expected, desired) == expected;
}

/// The host sees `value` only after all that this thread has written before.
SOFTLANE_INLINE void publish(std::uint32_t* word, std::uint32_t value) {
  __threadfence_system();
  *static_cast<volatile std::uint32_t*>(word) = value;
}

// NaN if either is.

SOFTLANE_INLINE float maximum(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}
SOFTLANE_INLINE float minimum(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}
SOFTLANE_INLINE double maximum(double a, double b) { return a > b || a != a ? a : b; }
SOFTLANE_INLINE double minimum(double a, double b) { return a < b || a != a ? a : b; }

/// The same for each of two halves side by side.
template <core::Half T>
SOFTLANE_INLINE std::uint32_t maximum_of_pairs(std::uint32_t a, std::uint32_t b) {
  std::uint32_t result;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("max.NaN.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  } else {
    asm("max.NaN.bf16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

/// 2^x to 2 ULP, in one instruction. A subnormal result is 0.
SOFTLANE_INLINE float rough_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// cos(pi x), which unlike cos needs no table in local memory.
SOFTLANE_INLINE float cos_pi(float x) { return cospif(x); }
SOFTLANE_INLINE double cos_pi(double x) { return cospi(x); }

/// Rounded down.
SOFTLANE_INLINE int log2(int x) { return 31 - __clz(x); }

/// Bits `shift` to `shift` + 31 of the two words, for a shift below 32.
SOFTLANE_INLINE std::uint32_t funnel(std::uint32_t low, std::uint32_t high, int shift) {
  return __funnelshift_r(low, high, shift);
}

SOFTLANE_INLINE float to_float(Float16 x) { return __half2float(__ushort_as_half(x.bits)); }
SOFTLANE_INLINE float to_float(BFloat16 x) { return core::to_float(x); }

/// Rounds two floats to a half type, ties to even, with `first` in the low bits.
template <core::Half T>
SOFTLANE_INLINE std::uint32_t round_pair(float first, float second) {
  std::uint32_t pair;
  if constexpr (std::is_same_v<T, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

}  // namespace softlane::cuda::device
