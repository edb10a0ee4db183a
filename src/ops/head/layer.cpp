#include "ops/head/layer.h"

namespace softlane::ops::head {

DType logits_dtype(const Linear& linear, const HeadOptions& options) {
  if (!linear.weight) return linear.input.dtype();
  const DType precision = precision_of(linear);
  return has_library_products(linear.input.device(), options) ? precision : sum_dtype(precision);
}

std::int64_t columns_of(const Linear& linear) {
  return linear.weight ? linear.weight->shape()[0] : linear.input.shape()[linear.input.rank() - 1];
}

Layer::Layer(const Linear& linear, const LinearGrads& grads, const ChunkPlan& plan,
             Matrices& matrices, DType logits_dtype, std::byte* kept)
    : plan_(plan), matrices_(matrices), precision_(precision_of(linear)) {
  if (!linear.weight) {
    Input& input = given_logits_.emplace(Input{TokenRows(linear.input)});
    input.rows.matrix.columns = plan.classes;
    if (!input.rows.axis.is_uniform())
      input.buffer = matrices.allocate(logits_dtype, plan.size, plan.classes);
    if (grads.input != nullptr && !input.grad.emplace(*grads.input).axis.is_uniform()) {
      input.grad_buffer = matrices.allocate(grads.input->dtype(), plan.size, plan.classes);
    }
    return;
  }
  logits_ = kept == nullptr ? matrices.allocate(logits_dtype, plan.size, plan.classes)
                            : StridedMatrix{kept,
                                            logits_dtype,
                                            plan.size,
                                            plan.classes,
                                            pitch_for(plan.classes, logits_dtype),
                                            static_cast<std::ptrdiff_t>(size_of(logits_dtype))};
  terms_.reserve(2);
  add_term(linear.input, *linear.weight, grads.input, grads.weight);
  if (const std::optional<LowRank>& low = linear.low_rank) {
    add_term(low->input, low->weight, grads.low_rank_input, grads.low_rank_weight);
  }
  if (linear.bias) add_bias(*linear.bias, grads.bias);
}

Layer::Input Layer::make_input(const View& values, const MutableView* grad) {
  Input input{TokenRows(values)};
  const auto is_plain = [&](const TokenRows& rows, DType dtype) {
    return plan_.is_in_order && rows.axis.is_uniform() &&
           matrices_.can_multiply(rows.matrix, dtype);
  };
  const std::int64_t features = input.rows.matrix.columns;
  if (!is_plain(input.rows, precision_))
    input.buffer = matrices_.allocate(precision_, plan_.size, features);
  if (grad == nullptr) return input;
  const TokenRows& rows = input.grad.emplace(*grad);
  if (plan_.has_gain || !(is_plain(rows, precision_) || is_plain(rows, sum_dtype(precision_)))) {
    input.grad_buffer = matrices_.allocate(sum_dtype(precision_), plan_.size, features);
  }
  return input;
}

Layer::Sum Layer::make_sum(const StridedMatrix& all) {
  const StridedMatrix real = all.with_rows(0, plan_.classes);
  const DType wide = sum_dtype(precision_);
  if (all.dtype == wide && matrices_.can_multiply(real, wide)) return {all, real};
  const bool is_one_product = plan_.entries <= plan_.size && !plan_.has_gain;
  if (is_one_product && matrices_.can_multiply(real, precision_)) return {all};
  // A bias's column is kept as a dense row, so that its product has few rows.
  if (all.columns == 1) return {all, matrices_.allocate(wide, 1, real.rows).transposed()};
  return {all, matrices_.allocate(wide, real.rows, real.columns)};
}

void Layer::add_term(const View& input, const View& weight, const MutableView* input_grad,
                     const MutableView* weight_grad) {
  core::ProductOperand operand{matrix_of(weight).with_rows(0, plan_.classes), precision_};
  if (!matrices_.can_multiply(operand.values, precision_)) {
    const StridedMatrix copy =
        matrices_.allocate(precision_, operand.values.rows, operand.values.columns);
    matrices_.copy({operand, copy});
    operand.values = copy;
  }
  terms_.push_back({make_input(input, input_grad), operand,
                    weight_grad != nullptr ? make_sum(matrix_of(*weight_grad)) : Sum{}});
}

void Layer::add_bias(const View& bias, const MutableView* grad) {
  bias_ = matrices_.allocate(sum_dtype(precision_), 1, plan_.classes);
  matrices_.copy({{matrix_of(bias).with_columns(0, plan_.classes), precision_}, bias_});
  if (grad == nullptr) return;
  bias_grad_ = make_sum(matrix_of(*grad).transposed());
  ones_ = matrices_.allocate(precision_, 1, plan_.size);
  auto* const one = reinterpret_cast<std::byte*>(&plan_.table.totals->one);
  matrices_.copy({{{one, DType::kFloat64, 1, plan_.size, 0, 0}}, ones_});
}

void Layer::start() const {
  const auto clear_input = [&](const Input& input, std::int64_t written_columns) {
    if (!input.grad) return;
    const StridedMatrix& all = input.grad->matrix;
    const bool has_gaps = input.grad_buffer.data != nullptr &&
                          (given_logits_ || !plan_.is_in_order || plan_.has_gain);
    matrices_.copy({{},
                    all.with_columns(has_gaps ? 0 : written_columns, all.columns),
                    {},
                    {&input.grad->axis}});
  };
  const auto clear_sum = [&](const Sum& sum) {
    matrices_.clear(
        sum.all.with_rows(plan_.entries > 0 && sum.all.rows > 0 ? plan_.classes : 0, sum.all.rows));
  };
  if (given_logits_) clear_input(*given_logits_, plan_.classes);
  for (const Term& term : terms_) {
    clear_input(term.input, term.weight.values.columns);
    clear_sum(term.weight_grad);
  }
  clear_sum(bias_grad_);
}

core::RowMap Layer::map_of(const TokenRows& rows, const Chunk& chunk) const {
  return {&rows.axis, plan_.table.tokens + chunk.first};
}

StridedMatrix Layer::chunk_of(const Input& input, const Chunk& chunk) const {
  if (input.buffer.data != nullptr) return input.buffer.with_rows(0, chunk.size);
  return input.rows.matrix.with_rows(chunk.first, chunk.size);
}

StridedMatrix Layer::grad_chunk_of(const Input& input, const Chunk& chunk) const {
  if (input.grad_buffer.data != nullptr) return input.grad_buffer.with_rows(0, chunk.size);
  return input.grad.value()
      .matrix.with_rows(chunk.first, chunk.size)
      .with_columns(0, input.rows.matrix.columns);
}

void Layer::gather(const Input& input, const Chunk& chunk) const {
  if (input.buffer.data == nullptr) return;
  matrices_.copy(
      {{input.rows.matrix, input.buffer.dtype}, chunk_of(input, chunk), map_of(input.rows, chunk)});
}

void Layer::scatter(const Input& input, const Chunk& chunk) const {
  if (input.grad_buffer.data == nullptr) return;
  const StridedMatrix from = grad_chunk_of(input, chunk);
  StridedMatrix to = input.grad.value().matrix;
  to.rows = from.rows;
  to.columns = from.columns;
  matrices_.copy({{from}, to, {}, map_of(input.grad.value(), chunk), inverse_gain()});
}

StridedMatrix Layer::logits(const Chunk& chunk, bool are_made) {
  if (given_logits_) {
    gather(*given_logits_, chunk);
    return chunk_of(*given_logits_, chunk);
  }
  const StridedMatrix out = logits_.with_rows(0, chunk.size);
  StridedMatrix addend = bias_;
  addend.rows = chunk.size;
  addend.row_stride = 0;
  for (const Term& term : terms_) {
    if (!are_made || term.weight_grad.all.data != nullptr) gather(term.input, chunk);
    if (!are_made)
      matrices_.multiply({{chunk_of(term.input, chunk), precision_}, term.weight, out, addend});
    addend = out;
  }
  return out;
}

StridedMatrix Layer::gradient_place(const Chunk& chunk) const {
  return given_logits_ ? grad_chunk_of(*given_logits_, chunk) : logits_.with_rows(0, chunk.size);
}

void Layer::add_to(const Sum& sum, const core::ProductOperand& by_class,
                   const core::ProductOperand& by_token, const Chunk& chunk) const {
  if (sum.all.data == nullptr) return;
  const StridedMatrix result = sum.all.with_rows(0, plan_.classes);
  const bool is_last = chunk.first + chunk.size == plan_.entries;
  // softlane's own product rounds as it writes, which saves a pass.
  const bool completes = sum.partial.data == nullptr || (is_last && !matrices_.has_library());
  matrices_.multiply({by_class, by_token, completes ? result : sum.partial,
                      chunk.first > 0 ? sum.partial : StridedMatrix{}});
  if (is_last && !completes && (sum.partial.data != result.data || plan_.has_gain)) {
    matrices_.copy({{sum.partial}, result, {}, {}, inverse_gain()});
  }
}

void Layer::take_gradient(const Chunk& chunk) const {
  if (given_logits_) return scatter(*given_logits_, chunk);
  const core::ProductOperand gradient{gradient_place(chunk), logits_.dtype, true};
  for (const Term& term : terms_) {
    if (term.input.grad) {
      matrices_.multiply({gradient, term.weight.transposed(), grad_chunk_of(term.input, chunk)});
      scatter(term.input, chunk);
    }
    add_to(term.weight_grad, gradient.transposed(),
           {chunk_of(term.input, chunk).transposed(), precision_}, chunk);
  }
  add_to(bias_grad_, gradient.transposed(), {ones_.with_columns(0, chunk.size)}, chunk);
}

}  // namespace softlane::ops::head
