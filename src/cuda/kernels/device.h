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
#define SOFTLANE_HAS_CLUSTERS \
  (__CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201)

namespace softlane::cuda::device {

/// The blocks that a kernel's registers must leave room for. An RTX 50 has shared memory for fewer,
/// and its code needs more registers.
constexpr int resident_blocks(int usual) {
#if __CUDA_ARCH__ >= 1200
  if (usual > 1) return usual - 1;
#endif
  return usual;
}

template <class K>
__global__ __launch_bounds__(
    kMostThreads,
    resident_blocks(K::kBlocksPerMultiprocessor)) void kernel(const __grid_constant__
                                                              typename K::Arguments arguments) {
  K::run(arguments);
}

/// The kernel that calls K::run on every thread.
template <class K>
const void* entry() {
  return reinterpret_cast<const void*>(&kernel<K>);
}

template <class K, class Constants>
struct WithConstants : K {
  SOFTLANE_INLINE static void run(typename K::Arguments arguments) {
    Constants::for_each_constant(arguments, [](auto& argument, auto value) { argument = value; });
    K::run(arguments);
  }
};

/// The same kernel for calls in which some arguments are constants (see cuda/lean.h). The compiler
/// leaves out the tests and the code that only other values need.
template <class K, class Constants>
const void* entry_with_constants() {
  return entry<WithConstants<K, Constants>>();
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

/// A bit for each lane, which is its `flag`.
SOFTLANE_INLINE std::uint32_t ballot(bool flag) { return __ballot_sync(~0U, flag); }

SOFTLANE_INLINE void sync_warp() { __syncwarp(); }
SOFTLANE_INLINE void sync_block() { __syncthreads(); }

/// The two halves of a cluster's barrier. It orders no access to memory but open_mailbox().
SOFTLANE_INLINE void arrive_at_cluster() {
#if SOFTLANE_HAS_CLUSTERS
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
}

SOFTLANE_INLINE void wait_for_cluster() {
#if SOFTLANE_HAS_CLUSTERS
  asm volatile("barrier.cluster.wait;" ::: "memory");
#endif
}

// An address must be aligned as T is. An address in shared memory is shared_start() plus some
// bytes.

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

// The same value. The compiler would otherwise work it out again at every use in a loop.

template <class T>
SOFTLANE_INLINE T* in_register(T* address) {
  asm("" : "+l"(address));
  return address;
}

SOFTLANE_INLINE int in_register(int value) {
  asm("" : "+r"(value));
  return value;
}

SOFTLANE_INLINE int shared_start() {
  extern __shared__ uint4 shared[];
  return static_cast<int>(__cvta_generic_to_shared(shared));
}

/// T is a pack, or an unsigned integer of 16 or 64 bits.
template <class T = Raw>
SOFTLANE_INLINE T load_shared(int address) {
  T x;
  if constexpr (std::is_same_v<T, Raw>) {
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.word[0]), "=r"(x.word[1]), "=r"(x.word[2]), "=r"(x.word[3])
                 : "r"(address)
                 : "memory");
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("ld.shared.b64 %0, [%1];" : "=l"(x) : "r"(address) : "memory");
  } else {
    asm volatile("ld.shared.b16 %0, [%1];" : "=h"(x) : "r"(address) : "memory");
  }
  return x;
}

SOFTLANE_INLINE void store_shared(int address, const Raw& pack) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(pack.word[0]),
               "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3])
               : "memory");
}

SOFTLANE_INLINE void store_shared(int address, std::uint16_t x) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(x) : "memory");
}

/// Adds to a word atomically, and returns what it was.
SOFTLANE_INLINE std::uint32_t add_shared(int address, std::uint32_t x) {
  std::uint32_t old;
  asm volatile("atom.shared.add.u32 %0, [%1], %2;" : "=r"(old) : "r"(address), "r"(x) : "memory");
  return old;
}

// A mailbox is an mbarrier at `mailbox` in shared memory, which counts the bytes that the blocks of
// the cluster send. Unlike a cluster's barrier that orders memory, it needs no device-wide fence.

/// One thread calls this, before arrive_at_cluster().
SOFTLANE_INLINE void open_mailbox([[maybe_unused]] int mailbox) {
#if SOFTLANE_HAS_CLUSTERS
  asm volatile(
      "mbarrier.init.shared::cta.b64 [%0], 1;\n\t"
      "fence.mbarrier_init.release.cluster;" ::"r"(mailbox)
      : "memory");
#endif
}

/// One thread calls this for each use of the mailbox, which is then full after `bytes` bytes. They
/// may have begun to arrive.
SOFTLANE_INLINE void expect_mail([[maybe_unused]] int mailbox, [[maybe_unused]] int bytes) {
#if SOFTLANE_HAS_CLUSTERS
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(mailbox), "r"(bytes)
               : "memory");
#endif
}

/// Writes a pack or a uint64 to the address `to` in the block that has `rank` in the cluster. Call
/// wait_for_cluster() first.
template <class T = Raw>
SOFTLANE_INLINE void send([[maybe_unused]] int rank, [[maybe_unused]] int mailbox,
                          [[maybe_unused]] int to, [[maybe_unused]] const T& x) {
#if SOFTLANE_HAS_CLUSTERS
  const auto remote = [rank](int local) {
    unsigned address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(local), "r"(rank));
    return address;
  };
  if constexpr (std::is_same_v<T, Raw>) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%1, %2, %3, %4}, "
        "[%5];" ::"r"(remote(to)),
        "r"(x.word[0]), "r"(x.word[1]), "r"(x.word[2]), "r"(x.word[3]), "r"(remote(mailbox))
        : "memory");
  } else {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];" ::"r"(
            remote(to)),
        "l"(x), "r"(remote(mailbox))
        : "memory");
  }
#endif
}

/// Waits until this block's mailbox is full, in the use that `use` counts from 0. The block must
/// not end before that.
SOFTLANE_INLINE void await_mail([[maybe_unused]] int mailbox, [[maybe_unused]] int use) {
#if SOFTLANE_HAS_CLUSTERS
  unsigned is_full;
  do {
    asm volatile(
        "{\n\t.reg .pred full;\n\t"
        "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 full, [%1], %2;\n\t"
        "selp.u32 %0, 1, 0, full;\n\t}"
        : "=r"(is_full)
        : "r"(mailbox), "r"(use & 1)
        : "memory");
  } while (is_full == 0);
#endif
}

/// Starts to bring a line of global memory into L2.
SOFTLANE_INLINE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

/// Starts to copy one pack to shared memory. It takes no register, so any number can be in flight.
SOFTLANE_INLINE void copy_pack(int to, const void* from) {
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
SOFTLANE_INLINE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// 1 / x to 1 ULP, in one instruction. A subnormal argument or result counts as 0.
SOFTLANE_INLINE float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// The nearest number from 0 to 1. NaN gives 0.
SOFTLANE_INLINE float clamp_to_unit(float x) { return __saturatef(x); }

/// cos(pi x), which unlike cos needs no table in local memory.
SOFTLANE_INLINE float cos_pi(float x) { return cospif(x); }
SOFTLANE_INLINE double cos_pi(double x) { return cospi(x); }

/// Rounded down.
SOFTLANE_INLINE int log2(int x) { return 31 - __clz(x); }

// As in <bit>.

SOFTLANE_INLINE int popcount(std::uint32_t x) { return __popc(x); }
SOFTLANE_INLINE int bit_width(std::uint32_t x) { return 32 - __clz(static_cast<int>(x)); }
SOFTLANE_INLINE int bit_width(std::uint64_t x) { return 64 - __clzll(static_cast<long long>(x)); }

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
