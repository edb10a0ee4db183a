// Decides how a call is laid over vectors, threads and scratch memory. Every plan adds a row's
// terms in the same order, so the choice affects speed alone.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/problem.h"
#include "core/row_op.h"

namespace softlane::cpu {

enum class Geometry {
  /// A vector holds neighbouring classes of one row.
  kContiguous,
  /// Each lane holds a different row, by way of scratch memory: short rows, and `inner > 1`.
  kRowPerLane,
  /// Each lane holds a different row, straight from memory. A tile is then a strip.
  kStridedBackward,
  /// Vectors lie over a few interleaved rows as memory has them. A tile is then one or more slabs.
  kSmallInner,
  /// As kContiguous, but each tile, then called a group, is stored as soon as it is reduced.
  kContiguousBackward,
};

/// The registers of scratch memory that each column of a slab may use.
inline constexpr int kColumnRegisters = 32;

struct Plan {
  Geometry geometry;
  /// The partial sums of a row: one for short rows, otherwise one per lane of a register.
  int accumulators;
  /// The element type that the inner loop reads and writes. Other operands, and any whose classes
  /// are not adjacent, pass through scratch memory.
  DType storage;

  int tile_rows;
  std::int64_t tiles;
  /// kRowPerLane: this many tiles, a power of two, move to and from memory together.
  int band_tiles;
  /// kStridedBackward: the rows that are adjacent in every operand. The last strip of such a run
  /// takes what is left of it. kSmallInner: the rows of each slab.
  std::int64_t run_rows;
  std::int64_t blocks;
  /// Whether all of a tile's blocks are still at hand when its store step comes.
  bool resident;
  /// kContiguous: whether the loop over one tile finds the maxima of the next.
  bool looks_ahead;
  /// Whether the reduce step leaves its exponentials in the output, rather than in scratch memory.
  bool keeps_in_output;
  /// How many bytes ahead of the reduce step each input is prefetched, or 0 where the hardware's
  /// own prefetcher does better. For kContiguousBackward, the first stands for all operands.
  std::ptrdiff_t prefetch_bytes[2];
  /// Whether stores bypass the caches.
  bool streaming;
  /// Whether a row's stores start at a cache line, with its edges apart. Streaming ones must.
  bool aligns_stores;

  int workers;
  /// Whether the workers split each tile by blocks. Otherwise they take whole tiles.
  bool split_rows;
  /// See ShareQueue.
  bool evens_out;
  /// With split_rows, they join their statistics after this many blocks.
  std::int64_t shared_blocks;
  /// A share is a run of whole bands. Shares do not depend on the number of workers.
  std::int64_t tiles_per_share;
  int shares;

  /// The elements in scratch memory from one row to the next, or from one slab; for kRowPerLane,
  /// from one class.
  std::int64_t pitch;
  /// Scratch bytes: each worker has the first, then `buffers` of the second, then the third.
  std::size_t kept_bytes;
  std::size_t buffer_bytes;
  int buffers;
  std::size_t maxima_bytes;

  SOFTLANE_INLINE std::size_t worker_bytes() const {
    return kept_bytes + buffers * buffer_bytes + maxima_bytes;
  }
};

/// What a plan is made for.
struct Machine {
  int register_bytes;
  int threads;
  /// See os::Processor.
  bool has_slow_misses;
  /// The portable kernels are for old or rare CPUs, and would take longest to compile. So they have
  /// only the two general geometries, and convert halves in scratch memory.
  bool is_minimal;
  /// See os::Processor.
  bool has_slow_l2 = false;
};

/// For a problem with rows and classes.
Plan make_plan(const core::Problem& problem, const core::OpTraits& traits, const Machine& machine);

/// Whether the inner loop can use the rows of `matrix` where they lie.
SOFTLANE_INLINE bool is_direct(const core::Matrix& matrix, DType storage) {
  return matrix.dtype == storage && matrix.classes.is_uniform() &&
         matrix.classes.stride() == static_cast<std::int64_t>(size_of(storage));
}

}  // namespace softlane::cpu
