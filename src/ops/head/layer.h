// A linear layer in the loop over chunks: it makes a chunk's logits, and takes their gradient back.
#pragma once

#include "core/tokens.h"
#include "ops/head/matrices.h"

namespace softlane::ops::head {

/// The entries [first, first + size) of a table of tokens.
struct Chunk {
  std::int64_t first;
  std::int64_t size;
};

/// What the layers of a call share.
struct ChunkPlan {
  const core::TokenTable& table;
  std::int64_t entries;
  /// The most entries in a chunk.
  std::int64_t size;
  /// Whether entry i is token i, and may be read whether or not it counts.
  bool is_in_order;
  /// This process's classes, without padding.
  std::int64_t classes;
  /// Whether the logits' gradient has a gain, which the table's totals undo.
  bool has_gain;
};

/// What the operands are rounded to.
inline DType precision_of(const Linear& linear) {
  return linear.dtype.value_or(linear.input.dtype());
}

DType logits_dtype(const Linear& linear, const HeadOptions& options);

/// The classes that the layer has, with any padding.
std::int64_t columns_of(const Linear& linear);

class Layer {
 public:
  /// Allocates all that it needs. `kept` is null, or room for the logits of all entries.
  Layer(const Linear& linear, const LinearGrads& grads, const ChunkPlan& plan, Matrices& matrices,
        DType logits_dtype, std::byte* kept);

  /// Zeroes the gradients that no chunk will write.
  void start() const;

  /// With `are_made`, they are in the kept memory already.
  StridedMatrix logits(const Chunk& chunk, bool are_made);

  /// Where the gradient of those logits is to go. It may be their own place.
  StridedMatrix gradient_place(const Chunk& chunk) const;

  /// Takes it from there. The last chunk completes the gradients.
  void take_gradient(const Chunk& chunk) const;

 private:
  /// An input, and its gradient if that is wanted. A buffer holds a chunk of either, if that cannot
  /// be used where it lies.
  struct Input {
    TokenRows rows;
    StridedMatrix buffer = {};
    std::optional<TokenRows> grad = std::nullopt;
    StridedMatrix grad_buffer = {};
  };

  /// A gradient that adds up over the chunks, with a row for each class.
  struct Sum {
    /// With its padding.
    StridedMatrix all = {};
    /// Where it adds up, which may be `all` itself. It is absent if one product writes the result.
    StridedMatrix partial = {};
  };

  /// One of the products that add up to the logits.
  struct Term {
    Input input;
    core::ProductOperand weight;
    Sum weight_grad;
  };

  Input make_input(const View& values, const MutableView* grad);
  Sum make_sum(const StridedMatrix& all);
  void add_term(const View& input, const View& weight, const MutableView* input_grad,
                const MutableView* weight_grad);
  void add_bias(const View& bias, const MutableView* grad);

  core::RowMap map_of(const TokenRows& rows, const Chunk& chunk) const;
  StridedMatrix chunk_of(const Input& input, const Chunk& chunk) const;
  StridedMatrix grad_chunk_of(const Input& input, const Chunk& chunk) const;
  void gather(const Input& input, const Chunk& chunk) const;
  void scatter(const Input& input, const Chunk& chunk) const;
  void add_to(const Sum& sum, const core::ProductOperand& by_class,
              const core::ProductOperand& by_token, const Chunk& chunk) const;
  const double* inverse_gain() const {
    return plan_.has_gain ? &plan_.table.totals->inverse_gain : nullptr;
  }

  const ChunkPlan& plan_;
  Matrices& matrices_;
  DType precision_;
  /// For a layer without a weight, which has nothing else.
  std::optional<Input> given_logits_;
  std::vector<Term> terms_;
  StridedMatrix logits_;
  /// A row in the dtype of the sums.
  StridedMatrix bias_;
  Sum bias_grad_;
  /// A row whose product with the logits' gradient is the bias's.
  StridedMatrix ones_;
};

}  // namespace softlane::ops::head
