// The C interface: its structs become views and options, and exceptions become statuses.
#include "softlane/c_api.h"

#include <cstdio>
#include <cstring>
#include <new>

#include "core/message.h"
#include "softlane/decoding.h"
#include "softlane/head.h"

struct softlane_decoding_head {  // NOLINT(readability-identifier-naming): C's name
  softlane::ops::DecodingHead head;
};

namespace softlane {
namespace {

static_assert(SOFTLANE_FLOAT32 == static_cast<int>(DType::kFloat32) &&
              SOFTLANE_INT64 == static_cast<int>(DType::kInt64) &&
              SOFTLANE_BOOL == static_cast<int>(DType::kBool) &&
              SOFTLANE_MEAN == static_cast<int>(ops::Reduction::kMean));

/// An array, so that keeping a message cannot fail.
thread_local char last_error[1024];

/// Reads the arguments of one function.
class Reader {
 public:
  explicit Reader(std::string_view op) : op_(op) {}

  MutableView array(std::string_view name, const softlane_array* given) const {
    if (given == nullptr) core::fail<ValueError>(op_, name, " is null, but must be an array");
    const softlane_array& a = *given;
    if (a.dtype < 0 || a.dtype > SOFTLANE_BOOL) {
      core::fail<TypeError>(op_, name, " has dtype ", a.dtype,
                            ", but must have one from SOFTLANE_FLOAT16 to SOFTLANE_BOOL");
    }
    if (a.rank < 0 || a.rank > static_cast<int>(kMaxRank) || (a.rank > 0 && a.shape == nullptr)) {
      core::fail<ValueError>(op_, name, " has rank ", a.rank, ", but must have one from 0 to ",
                             kMaxRank, ", and a shape of that many sizes");
    }
    if (a.device_type != SOFTLANE_CPU && a.device_type != SOFTLANE_CUDA) {
      core::fail<DeviceError>(op_, name, " has device_type ", a.device_type,
                              ", but must have SOFTLANE_CPU or SOFTLANE_CUDA");
    }
    const auto dims = [&](const std::int64_t* values) {
      return values == nullptr ? Dims() : Dims(std::span(values, a.rank));
    };
    const Device device =
        a.device_type == SOFTLANE_CPU ? Device{} : Device{DeviceType::kCuda, a.device_index};
    try {
      return {a.data, static_cast<DType>(a.dtype), dims(a.shape), dims(a.strides), device};
    } catch (const ValueError& error) {
      core::fail<ValueError>(op_, name, " is no array (", error.what(), ")");
    }
  }

  std::optional<MutableView> optional(std::string_view name, const softlane_array* given) const {
    return given == nullptr ? std::nullopt : std::optional(array(name, given));
  }

  /// The fields that an earlier release's struct lacks keep their defaults.
  template <class Options>
  Options options(const Options* given, Options defaults) const {
    if (given == nullptr) return defaults;
    if (given->size < sizeof(std::size_t) || given->size > sizeof(Options) ||
        given->size % 4 != 0) {
      core::fail<ValueError>(op_, "options has size ", given->size, ", but this release takes ",
                             sizeof(Options), "; start it from its SOFTLANE_..._DEFAULTS");
    }
    std::memcpy(&defaults, given, given->size);
    return defaults;
  }

  ops::Reduction reduction(std::int64_t given) const {
    if (given < SOFTLANE_NONE || given > SOFTLANE_MEAN) {
      core::fail<ValueError>(op_, "reduction is ", given,
                             ", but must be SOFTLANE_NONE, SOFTLANE_SUM or SOFTLANE_MEAN");
    }
    return static_cast<ops::Reduction>(given);
  }

  template <class T>
  ops::PerRow<T> per_row(std::string_view name, T number, const softlane_array* values) const {
    return values == nullptr ? ops::PerRow<T>(number) : ops::PerRow<T>(array(name, values));
  }

  ops::Filters filters(const softlane_sampling_options& o) const {
    return {per_row("temperatures", o.temperature, o.temperatures),
            per_row("top_ks", o.top_k, o.top_ks),
            per_row("top_ps", o.top_p, o.top_ps),
            per_row("min_ps", o.min_p, o.min_ps),
            optional("logit_bias", o.logit_bias),
            optional("history", o.history),
            per_row("repetition_penalties", o.repetition_penalty, o.repetition_penalties),
            per_row("frequency_penalties", o.frequency_penalty, o.frequency_penalties),
            per_row("presence_penalties", o.presence_penalty, o.presence_penalties),
            optional("bitmask", o.bitmask)};
  }

  ops::Randomness randomness(const softlane_sampling_options& o) const {
    return {per_row("seeds", o.seed, o.seeds), per_row("offsets", o.offset, o.offsets)};
  }

  template <class T>
  T& head(T* given) const {
    if (given == nullptr) core::fail<ValueError>(op_, "head is null, but must point to a head");
    return *given;
  }

  static std::optional<double> cap(double given) {
    return given == 0 ? std::nullopt : std::optional(given);
  }

  ops::LossOptions loss_options(const softlane_loss_options& o) const {
    return {.weight = optional("weight", o.weight),
            .ignore_index = o.ignore_index,
            .reduction = reduction(o.reduction),
            .label_smoothing = o.label_smoothing,
            .sample_weight = optional("sample_weight", o.sample_weight),
            .dim = o.dim,
            .softcap = cap(o.softcap),
            .temperature = o.temperature,
            .z_loss = o.z_loss};
  }

  ops::DistillationOptions distillation_options(const softlane_distillation_options& o) const {
    return {o.beta,
            o.temperature,
            cap(o.softcap),
            cap(o.teacher_softcap),
            optional("sample_weight", o.sample_weight),
            reduction(o.reduction)};
  }

  softlane_linear layer(std::string_view name, const softlane_linear* given) const {
    if (given == nullptr)
      core::fail<ValueError>(op_, name, " is null, but must be a softlane_linear");
    return options(given, SOFTLANE_LINEAR_DEFAULTS);
  }

  ops::Linear linear(const softlane_linear& o) const {
    return {array("input", o.input), array("weight", o.weight), optional("bias", o.bias)};
  }

 private:
  std::string_view op_;
};

const MutableView* or_null(const std::optional<MutableView>& view) {
  return view ? &*view : nullptr;
}

/// Calls `op(linear, arguments..., gradients, options, context)`, which is one of the heads.
template <class Op, class... Arguments>
void run_head(Op op, const Reader& read, const softlane_linear& layer,
              const softlane_array* grad_output, const Context& context,
              const Arguments&... arguments) {
  const auto input = read.optional("grad_input", layer.grad_input);
  const auto weight = read.optional("grad_weight", layer.grad_weight);
  const auto bias = read.optional("grad_bias", layer.grad_bias);
  const auto upstream = read.optional("grad_output", grad_output);
  const auto size = [](std::int64_t given) {
    return given == 0 ? std::nullopt : std::optional(given);
  };
  op(read.linear(layer), arguments...,
     ops::HeadGradients{{or_null(input), or_null(weight), or_null(bias)}, or_null(upstream)},
     ops::HeadOptions{size(layer.memory_budget), size(layer.num_classes)}, context);
}

ops::ScoreOptions score_options(const softlane_loss_options& o) {
  return {o.ignore_index, Reader::cap(o.softcap), o.temperature};
}

template <class Kind>
bool is_a(const std::exception& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
}

softlane_status status_of(const std::exception& error) {
  if (is_a<ValueError>(error)) return SOFTLANE_VALUE_ERROR;
  if (is_a<TypeError>(error)) return SOFTLANE_TYPE_ERROR;
  if (is_a<IndexError>(error)) return SOFTLANE_INDEX_ERROR;
  if (is_a<DeviceError>(error)) return SOFTLANE_DEVICE_ERROR;
  const bool is_memory = is_a<MemoryError>(error) || is_a<std::bad_alloc>(error);
  return is_memory ? SOFTLANE_MEMORY_ERROR : SOFTLANE_OTHER_ERROR;
}

/// Calls `work(reader, context)`.
template <class F>
softlane_status guarded(std::string_view op, void* stream, F work) noexcept {
  try {
    work(Reader(op), Context{.stream = stream});
    return SOFTLANE_OK;
  } catch (const std::exception& error) {
    std::snprintf(last_error, sizeof(last_error), "%s", error.what());
    return status_of(error);
  }
}

}  // namespace
}  // namespace softlane

using namespace softlane;

const char* softlane_last_error() { return last_error; }

// NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): it is a whole literal
const char* softlane_version() { return version().data(); }

softlane_status softlane_set_num_threads(int count) {
  return guarded("set_num_threads", nullptr, [&](Reader, Context) { set_num_threads(count); });
}

softlane_status softlane_softmax(const softlane_array* x, const softlane_array* out, int64_t dim,
                                 const softlane_softmax_options* options, void* stream) {
  return guarded("softmax", stream, [&](Reader read, Context context) {
    const auto o = read.options(options, SOFTLANE_SOFTMAX_DEFAULTS);
    ops::scaled_softmax(read.array("x", x), read.array("out", out), dim,
                        {o.scale, read.optional("mask", o.mask), o.causal != 0}, context);
  });
}

softlane_status softlane_log_softmax(const softlane_array* x, const softlane_array* out,
                                     int64_t dim, void* stream) {
  return guarded("log_softmax", stream, [&](Reader read, Context context) {
    ops::log_softmax(read.array("x", x), read.array("out", out), dim, context);
  });
}

softlane_status softlane_softmax_backward(const softlane_array* grad, const softlane_array* output,
                                          const softlane_array* out, int64_t dim, double scale,
                                          void* stream) {
  return guarded("softmax_backward", stream, [&](Reader read, Context context) {
    ops::scaled_softmax_backward(read.array("grad", grad), read.array("output", output),
                                 read.array("out", out), dim, scale, context);
  });
}

softlane_status softlane_log_softmax_backward(const softlane_array* grad,
                                              const softlane_array* output,
                                              const softlane_array* out, int64_t dim,
                                              void* stream) {
  return guarded("log_softmax_backward", stream, [&](Reader read, Context context) {
    ops::log_softmax_backward(read.array("grad", grad), read.array("output", output),
                              read.array("out", out), dim, context);
  });
}

softlane_status softlane_logsumexp(const softlane_array* x, const softlane_array* out, int64_t dim,
                                   const softlane_logsumexp_options* options, void* stream) {
  return guarded("logsumexp", stream, [&](Reader read, Context context) {
    const auto o = read.options(options, SOFTLANE_LOGSUMEXP_DEFAULTS);
    ops::scaled_logsumexp(read.array("x", x), read.array("out", out), dim,
                          {o.scale, read.optional("bias", o.bias)}, context);
  });
}

softlane_status softlane_cross_entropy(const softlane_array* logits, const softlane_array* target,
                                       const softlane_array* loss, const softlane_array* grad,
                                       const softlane_loss_options* options, void* stream) {
  return guarded("cross_entropy", stream, [&](Reader read, Context context) {
    const auto o = read.options(options, SOFTLANE_LOSS_DEFAULTS);
    const MutableView result = read.array("loss", loss);
    const auto gradient = read.optional("grad", grad);
    const auto upstream = read.optional("grad_output", o.grad_output);
    ops::loss_forward(read.array("logits", logits), read.array("target", target),
                      {.loss = &result, .grad = or_null(gradient)}, read.loss_options(o),
                      {.loss = or_null(upstream)}, context);
  });
}

softlane_status softlane_token_logprobs(const softlane_array* logits, const softlane_array* target,
                                        const softlane_array* logprob,
                                        const softlane_array* entropy,
                                        const softlane_loss_options* options, void* stream) {
  return guarded("token_logprobs", stream, [&](Reader read, Context context) {
    ops::LossOptions own = read.loss_options(read.options(options, SOFTLANE_LOSS_DEFAULTS));
    own.reduction = ops::Reduction::kNone;
    const MutableView result = read.array("logprob", logprob);
    const auto entropies = read.optional("entropy", entropy);
    ops::loss_forward(read.array("logits", logits), read.array("target", target),
                      {.logprob = &result, .entropy = or_null(entropies)}, own, {}, context,
                      {.op = "token_logprobs"});
  });
}

softlane_status softlane_distillation_loss(const softlane_array* student,
                                           const softlane_array* teacher,
                                           const softlane_array* loss, const softlane_array* grad,
                                           const softlane_distillation_options* options,
                                           void* stream) {
  return guarded("distillation_loss", stream, [&](Reader read, Context context) {
    const auto o = read.options(options, SOFTLANE_DISTILLATION_DEFAULTS);
    const MutableView result = read.array("loss", loss);
    const auto gradient = read.optional("grad", grad);
    const auto upstream = read.optional("grad_output", o.grad_output);
    ops::distillation_loss(read.array("student", student), read.array("teacher", teacher),
                           {&result, or_null(gradient)}, read.distillation_options(o),
                           or_null(upstream), context);
  });
}

softlane_status softlane_linear_cross_entropy(const softlane_linear* linear,
                                              const softlane_array* target,
                                              const softlane_array* loss,
                                              const softlane_loss_options* options, void* stream) {
  return guarded("linear_cross_entropy", stream, [&](Reader read, Context context) {
    const auto o = read.options(options, SOFTLANE_LOSS_DEFAULTS);
    run_head(ops::linear_cross_entropy, read, read.layer("linear", linear), o.grad_output, context,
             read.array("target", target), read.array("loss", loss), read.loss_options(o));
  });
}

softlane_status softlane_linear_token_logprobs(const softlane_linear* linear,
                                               const softlane_array* target,
                                               const softlane_array* logprob,
                                               const softlane_array* entropy,
                                               const softlane_loss_options* options, void* stream) {
  return guarded("token_logprobs", stream, [&](Reader read, Context context) {
    const auto o = read.options(options, SOFTLANE_LOSS_DEFAULTS);
    const MutableView result = read.array("logprob", logprob);
    const auto entropies = read.optional("entropy", entropy);
    run_head(ops::linear_token_logprobs, read, read.layer("linear", linear), o.grad_output, context,
             read.array("target", target), ops::TokenScores{&result, or_null(entropies)},
             score_options(o));
  });
}

softlane_status softlane_linear_gather_logprobs(const softlane_linear* linear,
                                                const softlane_array* index,
                                                const softlane_array* logprobs,
                                                const softlane_loss_options* options,
                                                void* stream) {
  return guarded("gather_logprobs", stream, [&](Reader read, Context context) {
    const auto o = read.options(options, SOFTLANE_LOSS_DEFAULTS);
    run_head(ops::linear_gather_logprobs, read, read.layer("linear", linear), o.grad_output,
             context, read.array("index", index), read.array("logprobs", logprobs),
             score_options(o));
  });
}

softlane_status softlane_linear_distillation_loss(const softlane_linear* student,
                                                  const softlane_linear* teacher,
                                                  const softlane_array* loss,
                                                  const softlane_distillation_options* options,
                                                  void* stream) {
  return guarded("linear_distillation_loss", stream, [&](Reader read, Context context) {
    const auto o = read.options(options, SOFTLANE_DISTILLATION_DEFAULTS);
    const MutableView result = read.array("loss", loss);
    run_head(ops::linear_distillation_loss, read, read.layer("student", student), o.grad_output,
             context, read.linear(read.layer("teacher", teacher)),
             ops::DistillationResults{.loss = &result}, read.distillation_options(o));
  });
}

softlane_status softlane_sample(const softlane_array* logits, const softlane_array* token,
                                const softlane_array* logprob,
                                const softlane_sampling_options* options, void* stream) {
  return guarded("sample", stream, [&](Reader read, Context context) {
    const auto o = read.options(options, SOFTLANE_SAMPLING_DEFAULTS);
    ops::sample(read.array("logits", logits), read.array("token", token),
                read.optional("logprob", logprob), read.filters(o), read.randomness(o), context);
  });
}

softlane_status softlane_filter_logits(const softlane_array* logits, const softlane_array* out,
                                       const softlane_sampling_options* options, void* stream) {
  return guarded("filter_logits", stream, [&](Reader read, Context context) {
    const auto o = read.options(options, SOFTLANE_SAMPLING_DEFAULTS);
    ops::filter_logits(read.array("logits", logits), read.array("out", out), read.filters(o),
                       o.min_keep, context);
  });
}

softlane_status softlane_top_logprobs(const softlane_array* logits, const softlane_array* values,
                                      const softlane_array* indices,
                                      const softlane_sampling_options* options, void* stream) {
  return guarded("top_logprobs", stream, [&](Reader read, Context context) {
    const auto o = read.options(options, SOFTLANE_SAMPLING_DEFAULTS);
    ops::top_logprobs(read.array("logits", logits), read.array("values", values),
                      read.array("indices", indices), read.filters(o).temperature, context);
  });
}

softlane_status softlane_decoding_head_create(softlane_decoding_head** head,
                                              const softlane_array* weight,
                                              const softlane_array* bias,
                                              const softlane_decoding_options* options,
                                              void* stream) {
  return guarded("DecodingHead", stream, [&](Reader read, Context context) {
    const auto o = read.options(options, SOFTLANE_DECODING_DEFAULTS);
    softlane_decoding_head*& result = read.head(head);
    result = new softlane_decoding_head{ops::DecodingHead(read.array("weight", weight),
                                                          read.optional("bias", bias),
                                                          {.scale = o.scale,
                                                           .softcap = Reader::cap(o.softcap),
                                                           .borrows_weight = o.borrows_weight != 0},
                                                          context)};
  });
}

void softlane_decoding_head_destroy(softlane_decoding_head* head) { delete head; }

softlane_status softlane_decoding_head_logits(const softlane_decoding_head* head,
                                              const softlane_array* hidden,
                                              const softlane_array* out, void* stream) {
  return guarded("logits", stream, [&](Reader read, Context context) {
    read.head(head).head.logits(read.array("hidden", hidden), read.array("out", out), context);
  });
}

softlane_status softlane_decoding_head_top_logits(const softlane_decoding_head* head,
                                                  const softlane_array* hidden,
                                                  const softlane_array* values,
                                                  const softlane_array* indices, void* stream) {
  return guarded("top_logits", stream, [&](Reader read, Context context) {
    read.head(head).head.top_logits(read.array("hidden", hidden), read.array("values", values),
                                    read.array("indices", indices), context);
  });
}

softlane_status softlane_decoding_head_sample(
    const softlane_decoding_head* head, const softlane_array* hidden, const softlane_array* token,
    const softlane_array* logprob, const softlane_sampling_options* options, void* stream) {
  return guarded("sample", stream, [&](Reader read, Context context) {
    const auto o = read.options(options, SOFTLANE_SAMPLING_DEFAULTS);
    read.head(head).head.sample(read.array("hidden", hidden), read.array("token", token),
                                read.optional("logprob", logprob), read.filters(o),
                                read.randomness(o), context);
  });
}
