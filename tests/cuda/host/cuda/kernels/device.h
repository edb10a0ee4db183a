// Stands in for src/cuda/kernels/device.h, which says what each of these means.
#pragma once

#include <bit>
#include <cstring>
#include <numbers>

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
      sizeof(Arguments)};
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

inline void sync_warp(int line = __builtin_LINE()) { host::wait_at(host::Barrier::kWarp, line); }
inline void sync_block(int line = __builtin_LINE()) { host::wait_at(host::Barrier::kBlock, line); }
inline void sync_cluster(int line = __builtin_LINE()) {
  host::wait_at(host::Barrier::kCluster, line);
}
inline void meet_cluster(int line = __builtin_LINE()) {
  host::wait_at(host::Barrier::kClusterWithoutMemory, line);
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
T load_cluster(int rank, int offset) {
  return core::load_unaligned<T>(
      host::reach_shared(rank, offset, sizeof(T), alignof(T), host::Use::kRead));
}

template <class T>
T load_shared(int offset) {
  return load_cluster<T>(-1, offset);
}

template <class T>
void store_shared(int offset, const T& value) {
  core::store_unaligned(host::reach_shared(-1, offset, sizeof(T), alignof(T), host::Use::kWrite),
                        value);
}

using host::await_copies;
using host::copy_pack;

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

/// As wrong as the instruction is allowed to be, in a direction that the argument's bits choose.
inline float rough_exp2(float x) {
  const float error = core::bits_as<std::uint32_t>(x) % 3 == 0 ? 0x1p-22F : -0x1p-22F;
  return x < -126 ? 0 : std::exp2(x) * (1 + error);
}

template <class T>
T cos_pi(T x) {
  return static_cast<T>(std::cos(std::numbers::pi * x));
}

inline int log2(int x) { return std::bit_width(static_cast<unsigned>(x)) - 1; }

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
