// The checks of a head's arguments.
#include <vector>

#include "ops/head/call.h"
#include "ops/head/layer.h"
#include "ops/last_dim.h"

namespace softlane::ops::head {
namespace {

using core::fail;

struct Operands {
  Named input;
  Named weight;
  Named bias;
  Named low_input;
  Named low_weight;

  std::array<Named, 5> all() const { return {input, weight, bias, low_input, low_weight}; }
};

Operands operands_of(const Linear& linear, bool is_teacher) {
  const LowRank* const low = or_null(linear.low_rank);
  return {{is_teacher ? "teacher_input" : "input", &linear.input},
          {is_teacher ? "teacher_weight" : "linear_weight", or_null(linear.weight)},
          {is_teacher ? "teacher_bias" : "linear_bias", or_null(linear.bias)},
          {is_teacher ? "the teacher's low-rank input" : "the low-rank input",
           low != nullptr ? &low->input : nullptr},
          {is_teacher ? "the teacher's low-rank weight" : "the low-rank weight",
           low != nullptr ? &low->weight : nullptr}};
}

std::int64_t last_size(const View& view) {
  return view.rank() == 0 ? 1 : view.shape()[view.rank() - 1];
}

Dims with_last(Dims batch, std::int64_t size) {
  batch.push_back(size);
  return batch;
}

void check_dtypes(std::string_view op, const Linear& linear, const Operands& operands) {
  const DType precision = precision_of(linear);
  if (!is_floating(precision) && linear.dtype) {
    fail<TypeError>(op, "dtype is ", precision,
                    ", but must be float16, bfloat16, float32 or float64");
  }
  for (const Named& operand : operands.all()) {
    check_floating(op, {operand});
    if (operand.view == nullptr) continue;
    const DType own = operand.view->dtype();
    if (!linear.dtype && own != precision) {
      fail<TypeError>(op, operand.name, " has dtype ", own, ", but must have the input's, ",
                      precision);
    }
    if ((own == DType::kFloat64) != (precision == DType::kFloat64)) {
      fail<TypeError>(op, operand.name, " has dtype ", own, ", but the products are in ", precision,
                      ", and float64 mixes with no other dtype");
    }
  }
}

void check_labels(const Call& call, const Dims& batch) {
  const View& labels = *call.labels;
  if (is_floating(labels.dtype()) || labels.dtype() == DType::kBool) {
    fail<TypeError>(call.op, call.labels_name(), " has dtype ", labels.dtype(),
                    ", but must hold integer labels");
  }
  check_shape(call.op, {call.labels_name(), &labels},
              call.has_picks ? with_last(batch, last_size(labels)) : batch,
              call.has_picks ? "some classes" : "one label", " for each row of the input");
}

void check_kept_logits(const Call& call) {
  const View& memory = call.head.kept_logits.value().memory;
  if (call.head.shards != nullptr || !call.linear.weight) {
    fail<ValueError>(call.op, "kept_logits is given, but needs a weight and no shards");
  }
  HeadOptions unlimited = call.head;
  unlimited.memory_budget = INT64_MAX;
  const std::int64_t bytes = kept_logits_bytes(call.linear, unlimited, false, call.teacher);
  if (memory.dtype() != DType::kUInt8 || memory.shape() != Dims(bytes) ||
      memory.strides()[0] != 1 || reinterpret_cast<std::uintptr_t>(memory.data()) % 16 != 0) {
    fail<ValueError>(call.op, "kept_logits has dtype ", memory.dtype(), " and shape ",
                     memory.shape(), ", but must be ", bytes, " dense uint8, aligned to 16 bytes");
  }
}

/// Returns the results.
std::vector<Named> check_results(const Call& call, const Dims& batch) {
  const std::string_view op = call.op;
  const bool is_reduced = call.reduction != Reduction::kNone;
  const Named values{call.is_negated || call.has_picks ? "logprob" : "loss", call.results.logprob};
  const Named entropy{"entropy", call.results.entropy};
  const Named correct{"correct", call.results.correct};
  const Named mean{"mean_logit", call.results.mean_logit};
  const Named upstream{"grad_output", call.gradients.grad_output};
  const Named entropy_grad{"entropy_grad", call.gradients.entropy_grad};
  check_floating(op, {values, entropy, mean, upstream, entropy_grad});
  if (correct.view != nullptr && correct.view->dtype() != DType::kBool) {
    fail<TypeError>(op, "correct has dtype ", correct.view->dtype(), ", but must be bool");
  }
  if (entropy_grad.view != nullptr && !call.is_negated) {
    fail<ValueError>(op, "entropy_grad is given, but only linear_token_logprobs takes it");
  }
  const Dims shape = is_reduced ? Dims() : call.has_picks ? call.labels->shape() : batch;
  check_shape(op, values, shape,
              is_reduced ? "as the loss is reduced" : "one value for each label or token");
  if (upstream.view != nullptr && upstream.view->rank() > 0) {
    check_shape(op, upstream, shape, "the shape of the ", values.name, ", or a scalar");
  }
  for (const Named& each : {entropy, correct, mean, entropy_grad})
    check_shape(op, each, batch, "one value for each token");

  std::vector<Named> results = {values, entropy, correct, mean};
  const LinearGrads& grads = call.gradients.grads;
  const std::array<Named, 5> wanted = {{{"grad_input", grads.input},
                                        {"grad_weight", grads.weight},
                                        {"grad_bias", grads.bias},
                                        {"the low-rank input's gradient", grads.low_rank_input},
                                        {"the low-rank weight's gradient", grads.low_rank_weight}}};
  const std::array<Named, 5> operands = operands_of(call.linear, false).all();
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i].view == nullptr) continue;
    if (operands[i].view == nullptr) {
      fail<ValueError>(op, wanted[i].name, " is asked for, but ", operands[i].name,
                       " is not given");
    }
    check_floating(op, {wanted[i]});
    check_shape(op, wanted[i], operands[i].view->shape(), "the shape of ", operands[i].name);
    results.push_back(wanted[i]);
  }
  if (call.head.kept_logits) {
    check_kept_logits(call);
    results.push_back({"kept_logits", &call.head.kept_logits->memory});
  }
  return results;
}

void check_layer(std::string_view op, const Linear& linear, bool is_teacher) {
  const Operands operands = operands_of(linear, is_teacher);
  check_dtypes(op, linear, operands);
  if (linear.input.rank() == 0) {
    fail<ValueError>(op, operands.input.name, " has shape (), but needs a last dim of ",
                     linear.weight ? "features" : "classes");
  }
  if (!linear.weight) {
    for (const Named& other : {operands.bias, operands.low_weight}) {
      if (other.view != nullptr)
        fail<ValueError>(op, other.name, " is given, but ", operands.weight.name, " is not");
    }
    return;
  }
  const std::int64_t classes = linear.weight->rank() == 0 ? 1 : linear.weight->shape()[0];
  check_shape(op, operands.weight, {classes, last_size(linear.input)},
              "the classes by the input's features");
  check_shape(op, operands.bias, classes, "one value for each class");
  if (!linear.low_rank) return;
  const std::int64_t rank = last_size(linear.low_rank->input);
  check_shape(op, operands.low_input, with_last(without_last(linear.input.shape()), rank),
              "a row for each token");
  check_shape(op, operands.low_weight, {classes, rank}, "the classes by the rank");
}

void check_sizes(std::string_view op, const HeadOptions& head) {
  for (const auto& [name, size] :
       {std::pair("memory_budget", head.memory_budget), {"num_classes", head.num_classes}}) {
    if (size && *size < 1)
      fail<ValueError>(op, name, " is ", *size, ", but must be from 1 to 2**63 - 1");
  }
}

}  // namespace

void check(const Call& call, const Context& context) {
  const std::string_view op = call.op;
  check_layer(op, call.linear, false);
  call.check_options();
  check_sizes(op, call.head);
  const Dims batch = without_last(call.linear.input.shape());
  const Named class_weight{"weight", call.class_weight};
  const Named sample_weight{"sample_weight", call.sample_weight};
  check_floating(op, {class_weight, sample_weight});
  check_shape(op, sample_weight, batch, "one weight for each row of the input");
  if (call.labels != nullptr) check_labels(call, batch);

  std::vector<Named> inputs = {{call.labels_name(), call.labels},
                               class_weight,
                               sample_weight,
                               {"entropy_grad", call.gradients.entropy_grad}};
  for (const Named& operand : operands_of(call.linear, false).all()) inputs.push_back(operand);
  if (call.teacher != nullptr) {
    check_layer(op, *call.teacher, true);
    const Operands teacher = operands_of(*call.teacher, true);
    if (!call.linear.weight || !call.teacher->weight) {
      fail<ValueError>(op, "linear_weight and teacher_weight must both be given");
    }
    const std::int64_t features = last_size(call.teacher->input);
    check_shape(op, teacher.input, with_last(batch, features), "one state for each token");
    check_shape(op, teacher.weight, {columns_of(call.linear), features},
                "as the student has that many classes");
    for (const Named& operand : teacher.all()) inputs.push_back(operand);
  }
  const std::vector<Named> results = check_results(call, batch);

  const Named first{"input", &call.linear.input};
  const Named upstream{"grad_output", call.gradients.grad_output};
  check_devices(op, {first, call.has_host_scalar() ? Named{} : upstream}, context);
  for (const Named& input : inputs) check_devices(op, {first, input}, context);
  inputs.push_back(upstream);
  std::erase_if(inputs, [](const Named& input) { return input.view == nullptr; });
  for (const Named& result : results) {
    if (result.view == nullptr) continue;
    check_devices(op, {first, result}, context);
    for (const Named& other : inputs) check_overlap(op, result, {}, {other});
    inputs.push_back(result);
  }
}

}  // namespace softlane::ops::head
