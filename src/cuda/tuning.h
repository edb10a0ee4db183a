// The thresholds that launches are planned by. They follow from the cards' published limits, and
// have not been tuned on a GPU.
#pragma once

namespace softlane::cuda::tuning {

/// For teams within a warp. Small blocks free their registers sooner.
inline constexpr int kWarpTierThreads = 128;

/// The shared memory that one thread works through. Its set-up takes a few hundred instructions,
/// so it should have 64 floats to show for them.
inline constexpr int kThreadBytes = 256;

/// The same where instructions set the pace: under a soft cap, in a loss with exact exponentials,
/// and in sampling and distillation, each of whose passes ends in a reduction.
inline constexpr int kBusyThreadBytes = 576;

/// The same when there are too few rows to fill the card, and latency is all that counts.
inline constexpr int kLeastThreadBytes = 64;

/// With fewer threads than this for each multiprocessor, rows count as few.
inline constexpr int kFullThreads = 512;

/// Three such blocks fit the 228 KiB of an H100's multiprocessor, so that one loads while another
/// computes and a third stores. Longer rows are spread over a cluster.
inline constexpr int kBlockBytes = 72 << 10;

/// A larger block has its multiprocessor to itself, which still beats reading the row twice.
inline constexpr int kMostBlockBytes = 140 << 10;

/// The most that any card allows. Beyond 8 it has to be asked for.
inline constexpr int kMostClusterBlocks = 16;

/// Threads lie across rows if at least this many are interleaved: a 32-byte sector of floats.
inline constexpr int kInterleavedRows = 8;

/// A warp joins a row's parts, each thread some of them in turn.
inline constexpr int kMostParts = 4096;

/// A sampler's block, which has room for two on a multiprocessor.
inline constexpr int kSelectionBlockBytes = 80 << 10;

/// Top-p first looks among several times so many of the largest logits, which hold the nucleus of
/// all but a flat row. A wrong guess costs one pass over the row.
inline constexpr int kLeastNucleus = 32;
inline constexpr int kClassesPerNucleusToken = 1024;

/// The terms of a loss's sum that one thread takes before a second launch is worth its latency.
inline constexpr int kTermsPerThread = 16;

}  // namespace softlane::cuda::tuning
