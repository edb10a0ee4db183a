// Every threshold of the CPU back end, with its reason. None of them changes a result's bits,
// except kShortRowBytes.
#pragma once

#include <cstdint>

namespace softlane::cpu::tuning {

/// Rows up to this many bytes, in the compute type, share vectors with their neighbours. Up to
/// here transposing costs less than a horizontal reduction and a masked tail for each row.
inline constexpr int kShortRowBytes = 160;

/// The bytes of rows, in the compute type, that go through the steps together. Enough to spread
/// the per-row arithmetic; few enough that the tiles in flight stay in L1 and L2.
inline constexpr int kTileBytes = 32 << 10;

/// The most exponentials, in bytes, that a thread keeps between the reduce and the store step.
/// They cover vocabularies of 512k floats. Longer rows compute theirs twice.
inline constexpr std::int64_t kKeptBytes = 2 << 20;

/// The elements that make another thread pay: several times the microsecond or two that it takes
/// to start and join one.
inline constexpr std::int64_t kElementsPerThread = 12 << 10;

/// Work is handed out in at most this many shares. Enough to even out unequal threads; few enough
/// that each is a long run through memory.
inline constexpr int kShares = 1024;

/// When threads share a row, they join their statistics after this many blocks.
inline constexpr int kSharedBlocks = 256;

/// Outputs this large would not stay in the last-level cache beside their inputs, so they bypass
/// it and save the read that a cached store begins with.
inline constexpr std::int64_t kStreamingBytes = 16 << 20;

/// Rows that do not start and end on cache lines stream only from this size, because their edges
/// are cached stores that nothing prefetches.
inline constexpr std::int64_t kStreamingRowBytes = 16 << 10;

/// How far a prefetch runs ahead of a sequential store: about a memory latency's worth.
inline constexpr int kPrefetchBytes = 2048;

/// How many tiles ahead each class of interleaved rows is prefetched.
inline constexpr int kPrefetchTiles = 2;

}  // namespace softlane::cpu::tuning
