// Stands in for src/cuda/kernels/device.h, which says what each of these means.
#pragma once

#include <bit>
#include <cstring>
#include <numbers>
#include <typeinfo>

#include "core/convert.h"
#include "cuda/kernels/raw.h"
#include "executor.h"

#define SOFTLANE_UNROLL
#define SOFTLANE_NO_UNROLL

namespace softlane::cuda::device {

template <class K>
const void* entry() {
  using Arguments = typename K::Arguments;
  static const host::KernelEntry kernel{
      [](const void* arguments) { K::run(*static_cast<const Arguments*>(arguments)); },
      sizeof(Arguments), typeid(K).name()};
  return &kernel;
}

/// Runs the very code of entry<K>(), which saves compiling it again.
template <class K, class Constants>
const void* entry_with_constants() {
  using Arguments = typename K::Arguments;
  const auto run = [](const void* given) {
    Arguments arguments = *static_cast<const Arguments*>(given);
    Constants::for_each_constant(arguments, [](auto& argument, auto value) { argument = value; });
    static_cast<const host::KernelEntry*>(entry<K>())->run(&arguments);
  };
  static const host::KernelEntry kernel{run, sizeof(Arguments), typeid(K).name()};
  return &kernel;
}

inline int thread_index() { return host::position.thread; }
inline int block_threads() { return host::position.block_threads; }
inline int block_index() { return host::position.block; }
inline int grid_blocks() { return host::position.grid_blocks; }

template <class T>
T shuffle_xor(T value, int lanes, int line = __builtin_LINE()) {
  static_assert(sizeof(T) <= host::kMostShuffledBytes);
  host::shuffle(&value, sizeof(T), lanes, line);
  return value;
}

inline std::uint32_t ballot(bool flag, int line = __builtin_LINE()) {
  return host::ballot(flag, line);
}

inline void sync_warp(int line = __builtin_LINE()) { host::wait_at(host::Barrier::kWarp, line); }
inline void sync_block(int line = __builtin_LINE()) { host::wait_at(host::Barrier::kBlock, line); }
using host::arrive_at_cluster;
inline void wait_for_cluster(int line = __builtin_LINE()) {
  host::wait_at(host::Barrier::kCluster, line);
}

template <class T>
T load_global(const void* from) {
  host::check_global(from, sizeof(T), alignof(T), host::Use::kRead);
  return core::load_unaligned<T>(from);
}

template <class T>
void store_global(void* to, const T& value) {
  host::check_global(to, sizeof(T), alignof(T), host::Use::kWrite);
  core::store_unaligned(to, value);
}

template <class T>
T in_register(T value) {
  return value;
}

inline int shared_start() { return 0; }

template <class T = Raw>
T load_shared(int offset) {
  return core::load_unaligned<T>(
      host::reach_shared(offset, sizeof(T), alignof(T), host::Use::kRead));
}

template <class T>
void store_shared(int offset, const T& value) {
  core::store_unaligned(host::reach_shared(offset, sizeof(T), alignof(T), host::Use::kWrite),
                        value);
}

using host::await_copies;
using host::await_mail;
using host::copy_pack;
using host::expect_mail;
using host::open_mailbox;

template <class T = Raw>
void send(int rank, int mailbox, int to, const T& value) {
  host::send(rank, mailbox, to, &value, sizeof(T));
}

inline std::uint32_t add_shared(int offset, std::uint32_t x) {
  std::byte* const word = host::reach_shared(offset, sizeof(x), sizeof(x), host::Use::kAtomic);
  const auto old = core::load_unaligned<std::uint32_t>(word);
  core::store_unaligned(word, old + x);
  return old;
}

inline void prefetch(const void* address) { host::check_global(address, 0, 1, host::Use::kRead); }

inline bool claim(std::uint32_t* word, std::uint32_t expected, std::uint32_t desired) {
  if (load_global<std::uint32_t>(word) != expected) return false;
  store_global(word, desired);
  return true;
}

inline void publish(std::uint32_t* word, std::uint32_t value) { store_global(word, value); }

template <class T>
T maximum(T a, T b) {
  return a > b || std::isnan(a) ? a : b;
}

template <class T>
T minimum(T a, T b) {
  return a < b || std::isnan(a) ? a : b;
}

template <core::Half T>
std::uint32_t maximum_of_pairs(std::uint32_t a, std::uint32_t b) {
  const auto larger = [&](unsigned shift) {
    const T x{static_cast<std::uint16_t>(a >> shift)};
    const T y{static_cast<std::uint16_t>(b >> shift)};
    const bool x_wins = core::to_float(x) > core::to_float(y) || std::isnan(core::to_float(x));
    return std::uint32_t{x_wins ? x.bits : y.bits} << shift;
  };
  return larger(0) | larger(16);
}

/// The farthest float within `ulps` of `exact`, on a side that the bits of `argument` choose. Two
/// in three are too small, so that the errors of a sum do not cancel. Subnormal results are 0.
inline float as_wrong_as_allowed(double exact, int ulps, float argument) {
  if (!std::isnormal(exact)) return static_cast<float>(exact);
  const double side = core::bits_as<std::uint32_t>(argument) % 3 == 0 ? 1 : -1;
  const double limit = exact + side * std::ldexp(ulps, std::ilogb(exact) - 23);
  auto result = static_cast<float>(limit);
  if (side * (result - limit) > 0) result = std::nextafter(result, static_cast<float>(exact));
  return std::fpclassify(result) == FP_SUBNORMAL ? 0 : result;
}

/// The PTX manual allows 2 ULP from the correctly rounded result, and gives 1 for an argument of 0.
inline float fast_exp2(float x) {
  return x == 0 ? 1 : as_wrong_as_allowed(static_cast<float>(std::exp2(double{x})), 2, x);
}

/// The PTX manual allows 1 ULP.
inline float fast_reciprocal(float x) { return as_wrong_as_allowed(1 / double{x}, 1, x); }

inline float clamp_to_unit(float x) { return x > 0 ? std::fmin(x, 1.0F) : 0; }

template <class T>
T cos_pi(T x) {
  return static_cast<T>(std::cos(std::numbers::pi * x));
}

inline int log2(int x) { return std::bit_width(static_cast<unsigned>(x)) - 1; }

using std::popcount;

template <class T>
int bit_width(T x) {
  return static_cast<int>(std::bit_width(x));
}

inline std::uint32_t funnel(std::uint32_t low, std::uint32_t high, int shift) {
  return static_cast<std::uint32_t>((std::uint64_t{high} << 32U | low) >> shift);
}

using core::to_float;

template <core::Half T>
std::uint32_t round_pair(float first, float second) {
  const auto round = [](float x) -> std::uint32_t {
    return std::is_same_v<T, Float16> ? core::to_float16(x).bits : core::to_bfloat16_even(x).bits;
  };
  return round(second) << 16U | round(first);
}

}  // namespace softlane::cuda::device
