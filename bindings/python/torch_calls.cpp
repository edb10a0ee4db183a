// The ops on PyTorch's tensors, for softlane/torch/_operators.py, which has allocated the results.
#include <nanobind/stl/string_view.h>

#include <algorithm>

#include "arguments.h"
#include "torch_tensors.h"

namespace softlane::python::torch {
namespace {

using nb::handle;

nb::object softmax(handle x, handle out, handle dim, bool is_log, handle scale, handle mask,
                   handle causal) {
  constexpr std::string_view kOp = "softmax";
  const MutableView input = borrow(x);
  const MutableView output = borrow(out);
  const Dims dims = read_dims(kOp, dim);
  const ops::SoftmaxOptions options{read_scale(kOp, scale), borrow_optional(mask),
                                    read_flag(kOp, "causal", causal)};
  return run_with_torch(input, [&](const Context& context) {
    is_log ? ops::log_softmax(input, output, dims, context)
           : ops::scaled_softmax(input, output, dims, options, context);
  });
}

nb::object softmax_backward(handle grad, handle saved, handle out, handle dim, bool is_log,
                            handle scale) {
  constexpr std::string_view kOp = "softmax_backward";
  const MutableView upstream = borrow(grad);
  const MutableView forward = borrow(saved);
  const MutableView output = borrow(out);
  const Dims dims = read_dims(kOp, dim);
  const double factor = read_scale(kOp, scale);
  return run_with_torch(forward, [&](const Context& context) {
    is_log ? ops::log_softmax_backward(upstream, forward, output, dims, context)
           : ops::scaled_softmax_backward(upstream, forward, output, dims, factor, context);
  });
}

nb::object logsumexp(handle x, handle out, handle dim, handle scale, handle bias) {
  constexpr std::string_view kOp = "logsumexp";
  const MutableView input = borrow(x);
  const MutableView output = borrow(out);
  const Dims dims = read_dims(kOp, dim);
  const ops::LogSumExpOptions options{read_scale(kOp, scale), borrow_optional(bias)};
  return run_with_torch(input, [&](const Context& context) {
    ops::scaled_logsumexp(input, output, dims, options, context);
  });
}

/// The arguments that all passes of a loss share.
struct Loss {
  Loss(std::string_view op, handle x, handle labels, handle weight, handle sample_weight,
       handle config)
      : logits(borrow(x)),
        target(borrow(labels)),
        options(read_loss_options(op, config)),
        names{.op = op} {
    options.weight = borrow_optional(weight);
    options.sample_weight = borrow_optional(sample_weight);
  }

  MutableView logits;
  MutableView target;
  ops::LossOptions options;
  ops::LossNames names;
};

/// The tensors of a dict that names them as LossResults does. It may have no others.
class NamedResults {
 public:
  explicit NamedResults(const nb::dict& tensors) {
    using Field = const MutableView* ops::LossResults::*;
    static constexpr std::pair<std::string_view, Field> kFields[] = {
        {"loss", &ops::LossResults::loss},
        {"statistics", &ops::LossResults::statistics},
        {"logprob", &ops::LossResults::logprob},
        {"entropy", &ops::LossResults::entropy},
        {"correct", &ops::LossResults::correct}};
    for (const auto& [key, tensor] : tensors) {
      const auto name = nb::cast<std::string_view>(key);
      const auto* const found = std::ranges::find(kFields, name, [](auto& f) { return f.first; });
      if (found == std::end(kFields)) throw nb::key_error();
      results_.*found->second = &views_[found - kFields].emplace(borrow(tensor));
    }
  }
  NamedResults(const NamedResults&) = delete;
  NamedResults& operator=(const NamedResults&) = delete;

  const ops::LossResults& operator*() const { return results_; }

 private:
  std::optional<MutableView> views_[5];
  ops::LossResults results_;
};

void loss_forward(std::string_view op, handle x, handle target, handle weight, handle sample_weight,
                  handle config, const nb::dict& wanted) {
  const Loss loss(op, x, target, weight, sample_weight, config);
  const NamedResults results(wanted);
  run_with_torch(loss.logits, [&](const Context& context) {
    ops::loss_forward(loss.logits, loss.target, *results, loss.options, {}, context, loss.names);
  });
}

/// With an entropy, `grad` is the gradient of the logprob rather than of the loss.
void loss_backward(handle x, handle target, handle weight, handle sample_weight, handle config,
                   handle statistics, handle entropy, handle grad, handle entropy_grad,
                   handle out) {
  const Loss loss("cross_entropy", x, target, weight, sample_weight, config);
  const MutableView saved = borrow(statistics);
  const MutableView upstream = borrow(grad);
  const MutableView output = borrow(out);
  const Optional saved_entropy(entropy);
  const Optional of_entropy(entropy_grad);
  ops::LossGradients gradients{.entropy = *of_entropy};
  (entropy.is_none() ? gradients.loss : gradients.logprob) = &upstream;
  run_with_torch(loss.logits, [&](const Context& context) {
    ops::loss_backward(loss.logits, loss.target, {saved, *saved_entropy}, gradients, output,
                       loss.options, context);
  });
}

/// The arguments that both passes of a distillation share.
struct Distillation {
  Distillation(handle x, handle target, handle sample_weight, handle config)
      : student(borrow(x)),
        teacher(borrow(target)),
        options(read_distillation_options("distillation_loss", config)) {
    options.sample_weight = borrow_optional(sample_weight);
  }

  void run(const ops::DistillationResults& results, const View* upstream = nullptr,
           const ops::DistillationStage& stage = {}) const {
    run_with_torch(student, [&](const Context& context) {
      ops::distillation_loss(student, teacher, results, options, upstream, context, stage);
    });
  }

  MutableView student;
  MutableView teacher;
  ops::DistillationOptions options;
};

void distill(handle student, handle teacher, handle sample_weight, handle config, handle loss,
             handle summary) {
  Distillation(student, teacher, sample_weight, config)
      .run({.loss = *Optional(loss), .summary = *Optional(summary)});
}

void distill_backward(handle student, handle teacher, handle sample_weight, handle config,
                      handle summaries, handle grad_output, handle out) {
  Distillation(student, teacher, sample_weight, config)
      .run({.grad = *Optional(out)}, *Optional(grad_output),
           {ops::DistillationStage::Kind::kFinish, *Optional(summaries)});
}

void sample(handle x, handle token, handle logprob, handle filters, handle seed, handle offset) {
  const MutableView logits = borrow(x);
  const MutableView tokens = borrow(token);
  const MutableView logprobs = borrow(logprob);
  const ops::Filters options = read_filters("sample", filters, borrow_option);
  const ops::Randomness randomness = read_randomness(seed, offset, borrow_option);
  run_with_torch(logits, [&](const Context& context) {
    ops::sample(logits, tokens, logprobs, options, randomness, context);
  });
}

void filter_logits(handle x, handle out, handle filters, handle min_keep) {
  constexpr std::string_view kOp = "filter_logits";
  const MutableView logits = borrow(x);
  const MutableView output = borrow(out);
  const ops::Filters options = read_filters(kOp, filters, borrow_option);
  const std::int64_t kept = read_integer(kOp, "min_keep", min_keep);
  run_with_torch(logits, [&](const Context& context) {
    ops::filter_logits(logits, output, options, kept, context);
  });
}

void top_logprobs(handle x, handle values, handle indices, handle temperature) {
  const MutableView logits = borrow(x);
  const MutableView best = borrow(values);
  const MutableView classes = borrow(indices);
  const auto divisor = temperature.is_none() ? 1.0
                                             : read_per_row<double>("top_logprobs", "temperature",
                                                                    temperature, borrow_option);
  run_with_torch(logits, [&](const Context& context) {
    ops::top_logprobs(logits, best, classes, divisor, context);
  });
}

void check_top_logprobs(handle x, handle k) {
  ops::selection_shape(borrow(x), read_integer("top_logprobs", "k", k));
}

void check_softmax_options(handle scale, handle causal) {
  ops::check_options(ops::SoftmaxOptions{.scale = read_scale("softmax", scale),
                                         .causal = read_flag("softmax", "causal", causal)});
}

void check_logsumexp_options(handle scale) {
  ops::check_options(ops::LogSumExpOptions{read_scale("logsumexp", scale)});
}

void check_loss_options(std::string_view op, handle config) {
  ops::check_options(read_loss_options(op, config), {.op = op});
}

void* as_pointer(std::uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

void define_calls(nb::module_& module) {
  module.def("torch_connect", connect);
  module.attr("torch_cached_result_bytes") = kCachedResultBytes;
  module.def("torch_find_storage_layout", [](std::uintptr_t tensor, std::uintptr_t storage,
                                             std::uintptr_t data) {
    return find_storage_layout(as_pointer(tensor), as_pointer(storage), as_pointer(data));
  });
  module.def("torch_move_to_cache", [](handle result, std::uintptr_t tensor, handle input) {
    move_to_cache(as_pointer(tensor), borrow(result), borrow(input).data());
  });
  define(module, "torch_softmax", softmax);
  define(module, "torch_softmax_backward", softmax_backward);
  define(module, "torch_logsumexp", logsumexp);
  define(module, "torch_loss_forward", loss_forward);
  define(module, "torch_loss_backward", loss_backward);
  define(module, "torch_distill", distill);
  define(module, "torch_distill_backward", distill_backward);
  module.attr("torch_distillation_summary_values") = ops::kDistillationSummaryValues;
  define(module, "torch_sample", sample);
  define(module, "torch_filter_logits", filter_logits);
  define(module, "torch_top_logprobs", top_logprobs);
  define(module, "torch_check_top_logprobs", check_top_logprobs);
  define(module, "check_softmax_options", check_softmax_options);
  define(module, "check_logsumexp_options", check_logsumexp_options);
  define(module, "check_loss_options", check_loss_options);
}

}  // namespace softlane::python::torch
