// Every threshold of the CPU back end, with its reason. None of them changes a row's bits,
// except kShortRowBytes, kFewDistilledClasses and those that cut a product's sums.
#pragma once

#include <cstdint>
#include <optional>

namespace softlane::cpu::tuning {

/// Rows up to this many bytes, in the compute type, share vectors with their neighbours. Up to
/// here transposing costs less than a horizontal reduction and a masked tail for each row.
inline constexpr int kShortRowBytes = 192;

/// The same for distillation, in classes. It has several reductions and logarithms for each row.
inline constexpr int kFewDistilledClasses = 160;

/// Interleaved rows are gathered one at a time if they are fewer than this in all, as most lanes
/// would idle, or if fewer than the second lie side by side, as each move would be tiny.
inline constexpr int kFewestInterleavedRows = 16;
inline constexpr int kShortestRun = 4;

/// From this many Quads in a row, it pays to branch around the handling of maximal entries,
/// although that branch is mispredicted once in each row.
inline constexpr int kSparseMaximumQuads = 6;

/// The bytes of each operand in a group of rows, so that all three stay in L1 between the steps.
inline constexpr int kGroupBytes = 8 << 10;

/// The same from Thresholds::small_groups_from_bytes.
inline constexpr int kSmallGroupBytes = 2 << 10;

/// From Thresholds::few_rows_from_bytes, rows go few_rows() at a time, as narrower elements need
/// more rows to repay the fold. They go singly if they have this size for each of those.
inline constexpr int kSingleRowBytes = 256;
constexpr int few_rows(int element_bytes) { return 8 / element_bytes; }

/// With this many rows of several blocks each, threads are even enough without sharing any.
inline constexpr std::int64_t kLongRowsPerThread = 4;

/// What it costs to start and finish sampling a row, in classes of a softmax.
inline constexpr std::int64_t kSelectionRowClasses = 2 << 10;

/// Work is handed out in at most this many shares. Enough to even out unequal threads; few enough
/// that each is a long run through memory.
inline constexpr int kShares = 1024;

/// With fewer shares than this for each thread, see Thresholds::resident_elements.
inline constexpr int kFewShares = 3;

/// Up to this many classes, comparing the labels with each costs less than looking up their logits.
inline constexpr int kComparedClasses = 6;

/// So many class weights go into a table in the time that it takes to read one where it lies.
inline constexpr int kTableEntriesPerLookup = 16;

/// How far a prefetch runs ahead of a sequential load or store: about a memory latency's worth.
inline constexpr int kPrefetchBytes = 2048;

/// How far a prefetch from L2 to L1 runs ahead, in the short runs that a band takes from each
/// class.
inline constexpr int kPrefetchClasses = 4;

/// The most tiles in a band. One tile of interleaved rows takes only two cache lines from each
/// class, and memory is slow to serve runs so short.
inline constexpr int kBandTiles = 4;

/// A slab has a fixed cost for each of its rows, which this many classes repay. An op with neither
/// a maximum nor a target has less of that cost, and needs only so many elements.
inline constexpr int kSlabClasses = 192;
inline constexpr int kLightSlabElements = 32;

/// The vectors of a slab whose columns are taken one after another. Enough to repay the start of
/// each column; few enough that a cache line is still in L1 when the next column needs it.
inline constexpr int kSegmentVectors = 256;

/// The bytes that a strip takes from each class: a run that the hardware's prefetcher can follow,
/// with sums that fit L1.
inline constexpr int kStripBytes = 2048;

/// The most bytes of a row of a product's operand that are packed at a time. Each block of so many
/// loads and stores the result once more, and a panel of such rows should stay in L1.
inline constexpr int kMostProductRowBytes = 1536;

/// Up to this many rows of a product's result, packing the other operand costs more than it saves.
inline constexpr int kFewRows = 16;

/// The most slices that a product's long sums are cut into, so that threads can share them.
inline constexpr int kMostSlices = 16;

/// The thresholds that only large inputs cross.
struct Thresholds {
  /// The bytes of rows, in the compute type, that go through the steps together. Enough to spread
  /// the per-row arithmetic; few enough that the tiles in flight stay in L2.
  int tile_bytes = 64 << 10;

  /// The same for an op that finds no maximum. It has little to do per row or per element, so what
  /// counts is that the store step finds the inputs still close by.
  int light_tile_bytes = 16 << 10;

  /// Logits up to this size take light tiles for any op. In a few large ones, the first search for
  /// maxima and the last store step would be most of the work, and those overlap with nothing.
  std::int64_t few_tiles_bytes = 128 << 10;

  /// A memory-bound op on operands of this size waits for L3 or memory, which deliver most when
  /// reads and writes alternate often. So it takes small groups.
  std::int64_t small_groups_from_bytes = 4 << 20;

  /// Zen 4 gains up to half again from operands of this size if reads and writes alternate every
  /// few hundred bytes.
  std::int64_t few_rows_from_bytes = 2 << 20;

  /// The most bytes in a band, which has to stay in L2.
  std::int64_t band_bytes = 256 << 10;

  /// Where groups prefetch at all, they do from operands of this size: three of them leave L2.
  std::int64_t groups_prefetch_from_bytes = 256 << 10;

  /// The most exponentials, in bytes, that a thread keeps between the reduce and the store step.
  /// They cover vocabularies of 512k floats. Longer rows compute theirs twice.
  std::int64_t kept_bytes = 2 << 20;

  /// The elements that make another thread pay: it takes 2 to 7 microseconds to start and join one
  /// in a virtual machine.
  std::int64_t elements_per_thread = 12 << 10;

  /// Up to this many elements for each thread, operands stay in its L2 from call to call. To take
  /// over one of another's few shares would then cost more than to wait.
  std::int64_t resident_elements = 128 << 10;

  /// The elements that make a share worth the atomic operation that takes it.
  std::int64_t share_elements = 8 << 10;

  /// When threads share a row, they join their statistics after this many blocks.
  int shared_blocks = 256;

  /// A call that touches more than the last-level cache holds writes past it, and saves the read
  /// that a cached store begins with. The size that the system reports is held between these two: a
  /// large cache is shared by many cores, and a small one is seldom the whole story.
  std::int64_t least_cached_bytes = 8 << 20;
  std::int64_t most_cached_bytes = 20 << 20;

  /// Rows that do not start and end on cache lines stream only from this size, because their edges
  /// are cached stores. A memory-bound op has no arithmetic to hide those behind.
  std::int64_t streaming_row_bytes = 2 << 10;
  std::int64_t memory_bound_streaming_row_bytes = 16 << 10;

  /// From this size, a row's aligned stores repay the two edges that they leave.
  std::int64_t aligned_row_bytes = 2 << 10;

  /// Logits of fewer bytes are likely to be in L2 or L3 with their results. Prefetches then cost
  /// more than they save, except where L3 is slow, which has the second size.
  std::int64_t prefetch_from_bytes = 2 << 20;
  std::int64_t slow_prefetch_from_bytes = 256 << 10;

  /// What it costs to split a row, in the time of blocks: the threads are joined twice.
  int split_blocks = 2;

  /// See kMostProductRowBytes, which it may not exceed.
  std::int64_t product_row_bytes = kMostProductRowBytes;

  /// The bytes of a packed block of a product's second operand. It stays in L2, where the next
  /// block joins it.
  std::int64_t product_block_bytes = 256 << 10;

  /// The most rows and columns of a product's result in one task. Each task packs its operands
  /// anew, which that many repay.
  std::int64_t task_rows = 1032;
  std::int64_t task_columns = 2048;

  /// The fewest terms in a slice of a product's sums.
  std::int64_t slice_depth = 2048;

  /// The multiply-adds that make another thread pay.
  std::int64_t products_per_thread = 1 << 20;

  /// A smaller weight is read about as quickly as it is screened.
  std::int64_t screened_from_weights = 1 << 20;

  /// Screening gives up if it would score more than one in so many classes. It then rests for some
  /// calls, as the next rows are likely to be as flat.
  std::int64_t classes_per_candidate = 8;
  int screening_rest = 7;

  /// What the margin of a bound is multiplied by. Any less makes results wrong.
  float margin_factor = 1;

  /// Whether the scan uses VNNI where there is any.
  bool scans_with_vnni = true;

  /// See os::Processor. The defaults are what the processor has.
  std::optional<bool> multiplies_pairs = std::nullopt;
  std::optional<bool> has_slow_misses = std::nullopt;
};

/// Those in force. Only tests change them, between calls, so that small inputs reach every plan.
inline constinit Thresholds thresholds;

}  // namespace softlane::cpu::tuning
