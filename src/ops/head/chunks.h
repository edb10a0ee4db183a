// The one loop over chunks of tokens, for every loss and device.
#pragma once

#include "ops/head/layer.h"
#include "ops/head/shards.h"

namespace softlane::ops::head {

/// What a loss gets for a chunk.
struct ChunkLogits {
  Chunk chunk;
  StridedMatrix logits;
  StridedMatrix teacher;
  /// Where the logits' gradient goes. It has no rows if none is wanted.
  StridedMatrix gradient;
};

class Chunks {
 public:
  /// Checks the call, on every process, and allocates. It writes no result.
  Chunks(const Call& call, const Context& context);

  const Call& call() const { return call_; }
  Matrices& matrices() { return matrices_; }
  const Vocabulary& vocabulary() const { return vocabulary_; }
  const core::TokenTable& table() const { return tokens_.table; }
  std::int64_t chunk_size() const { return plan_.value().size; }
  /// That of the table's results.
  DType dtype() const { return table().is_double ? DType::kFloat64 : DType::kFloat32; }

  /// A chunk's part of an array of the table, which has a last dim if `per_entry` is above 1.
  std::optional<MutableView> slice(void* array, DType dtype, const Chunk& chunk,
                                   std::int64_t per_entry = 1) const;

  /// `loss` fills the chunk's results in the table, and writes the gradient.
  void run(const std::function<void(const ChunkLogits&)>& loss);

 private:
  std::int64_t most_chunk_size() const;
  void describe_tokens();
  void allocate_inputs();
  void allocate_results(std::int64_t entries);
  /// Returns the totals only if the host has them without a wait, or shards make it wait anyway.
  std::optional<core::TokenTotals> gather_tokens(std::int64_t classes);
  void make_layers();

  const Call& call_;
  Matrices matrices_;
  core::TokenProblem<core::Line> tokens_{};
  Vocabulary vocabulary_{};
  std::optional<ChunkPlan> plan_;
  std::optional<Layer> layer_;
  std::optional<Layer> teacher_;
  /// Every shard's picks.
  std::byte* all_values_ = nullptr;
};

}  // namespace softlane::ops::head
