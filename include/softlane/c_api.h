/* softlane for C, and for languages that call C. Link with `pkg-config --cflags --libs softlane`.
 *
 * The functions are those of ops.h, sampling.h, decoding.h, distillation.h and head.h, which
 * describe them in full. Each checks its arguments before it writes anything, returns a status, and
 * may be called from several threads at once. Null stands for an array that is left out, or for
 * default options. `stream` is the cudaStream_t for arrays on a GPU, and is ignored on the CPU.
 *
 * Start a struct of options from its SOFTLANE_..._DEFAULTS. Its first field is its size, so that a
 * later release can add fields and still run programs that were built against this one. */
#ifndef SOFTLANE_C_API_H
#define SOFTLANE_C_API_H

/* NOLINTBEGIN(modernize-*,performance-enum-size,readability-identifier-naming): this is C */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef enum softlane_status {
  SOFTLANE_OK = 0,
  SOFTLANE_VALUE_ERROR = 1,
  SOFTLANE_TYPE_ERROR = 2,
  SOFTLANE_INDEX_ERROR = 3,
  SOFTLANE_DEVICE_ERROR = 4,
  SOFTLANE_MEMORY_ERROR = 5,
  SOFTLANE_OTHER_ERROR = 6
} softlane_status;

enum {
  SOFTLANE_FLOAT16 = 0,
  SOFTLANE_BFLOAT16 = 1,
  SOFTLANE_FLOAT32 = 2,
  SOFTLANE_FLOAT64 = 3,
  SOFTLANE_INT8 = 4,
  SOFTLANE_INT16 = 5,
  SOFTLANE_INT32 = 6,
  SOFTLANE_INT64 = 7,
  SOFTLANE_UINT8 = 8,
  SOFTLANE_UINT16 = 9,
  SOFTLANE_UINT32 = 10,
  SOFTLANE_UINT64 = 11,
  SOFTLANE_BOOL = 12
};
enum { SOFTLANE_CPU = 0, SOFTLANE_CUDA = 1 };
enum { SOFTLANE_NONE = 0, SOFTLANE_SUM = 1, SOFTLANE_MEAN = 2 };

/* An array that the caller owns. */
typedef struct softlane_array {
  void* data;
  int32_t dtype;
  int32_t rank;
  const int64_t* shape;
  /* In elements. Null means row-major. */
  const int64_t* strides;
  int32_t device_type;
  int32_t device_index;
} softlane_array;

/* The message of this thread's last failed call. It lasts until the next one fails. */
const char* softlane_last_error(void);
const char* softlane_version(void);
softlane_status softlane_set_num_threads(int count);

typedef struct softlane_softmax_options {
  size_t size;
  double scale;
  const softlane_array* mask;
  int64_t causal;
} softlane_softmax_options;
#define SOFTLANE_SOFTMAX_DEFAULTS \
  { sizeof(softlane_softmax_options), 1.0, NULL, 0 }

softlane_status softlane_softmax(const softlane_array* x, const softlane_array* out, int64_t dim,
                                 const softlane_softmax_options* options, void* stream);
softlane_status softlane_log_softmax(const softlane_array* x, const softlane_array* out,
                                     int64_t dim, void* stream);
softlane_status softlane_softmax_backward(const softlane_array* grad, const softlane_array* output,
                                          const softlane_array* out, int64_t dim, double scale,
                                          void* stream);
softlane_status softlane_log_softmax_backward(const softlane_array* grad,
                                              const softlane_array* output,
                                              const softlane_array* out, int64_t dim, void* stream);

typedef struct softlane_logsumexp_options {
  size_t size;
  double scale;
  const softlane_array* bias;
} softlane_logsumexp_options;
#define SOFTLANE_LOGSUMEXP_DEFAULTS \
  { sizeof(softlane_logsumexp_options), 1.0, NULL }

softlane_status softlane_logsumexp(const softlane_array* x, const softlane_array* out, int64_t dim,
                                   const softlane_logsumexp_options* options, void* stream);

typedef struct softlane_loss_options {
  size_t size;
  /* The dim of the classes. */
  int64_t dim;
  int64_t reduction;
  int64_t ignore_index;
  double label_smoothing;
  /* 0 means no cap. */
  double softcap;
  double temperature;
  double z_loss;
  const softlane_array* weight;
  const softlane_array* sample_weight;
  const softlane_array* grad_output;
} softlane_loss_options;
#define SOFTLANE_LOSS_DEFAULTS \
  { sizeof(softlane_loss_options), -1, SOFTLANE_MEAN, -100, 0.0, 0.0, 1.0, 0.0, NULL, NULL, NULL }

/* `grad` may be null, or `logits` itself. */
softlane_status softlane_cross_entropy(const softlane_array* logits, const softlane_array* target,
                                       const softlane_array* loss, const softlane_array* grad,
                                       const softlane_loss_options* options, void* stream);
/* Each label's log-probability and, unless it is null, its row's entropy. Nothing is reduced. */
softlane_status softlane_token_logprobs(const softlane_array* logits, const softlane_array* target,
                                        const softlane_array* logprob,
                                        const softlane_array* entropy,
                                        const softlane_loss_options* options, void* stream);

typedef struct softlane_distillation_options {
  size_t size;
  double beta;
  double temperature;
  /* 0 means no cap. */
  double softcap;
  double teacher_softcap;
  int64_t reduction;
  const softlane_array* sample_weight;
  const softlane_array* grad_output;
} softlane_distillation_options;
#define SOFTLANE_DISTILLATION_DEFAULTS \
  { sizeof(softlane_distillation_options), 0.0, 1.0, 0.0, 0.0, SOFTLANE_MEAN, NULL, NULL }

softlane_status softlane_distillation_loss(const softlane_array* student,
                                           const softlane_array* teacher,
                                           const softlane_array* loss, const softlane_array* grad,
                                           const softlane_distillation_options* options,
                                           void* stream);

/* An output layer on its hidden states, whose logits are input weight^T + bias. */
typedef struct softlane_linear {
  size_t size;
  const softlane_array* input;
  const softlane_array* weight;
  const softlane_array* bias;
  /* Where the gradients go. Those that are null are not computed. A teacher has none. */
  const softlane_array* grad_input;
  const softlane_array* grad_weight;
  const softlane_array* grad_bias;
  /* 0 means the default. A teacher has those of its student. */
  int64_t memory_budget;
  int64_t num_classes;
} softlane_linear;
#define SOFTLANE_LINEAR_DEFAULTS \
  { sizeof(softlane_linear), NULL, NULL, NULL, NULL, NULL, NULL, 0, 0 }

/* The heads: the same losses on a layer's logits, which are made a few tokens at a time. */
softlane_status softlane_linear_cross_entropy(const softlane_linear* linear,
                                              const softlane_array* target,
                                              const softlane_array* loss,
                                              const softlane_loss_options* options, void* stream);
/* The next two take the options' ignore_index, softcap, temperature and grad_output. */
softlane_status softlane_linear_token_logprobs(const softlane_linear* linear,
                                               const softlane_array* target,
                                               const softlane_array* logprob,
                                               const softlane_array* entropy,
                                               const softlane_loss_options* options, void* stream);
softlane_status softlane_linear_gather_logprobs(const softlane_linear* linear,
                                                const softlane_array* index,
                                                const softlane_array* logprobs,
                                                const softlane_loss_options* options, void* stream);
softlane_status softlane_linear_distillation_loss(const softlane_linear* student,
                                                  const softlane_linear* teacher,
                                                  const softlane_array* loss,
                                                  const softlane_distillation_options* options,
                                                  void* stream);

typedef struct softlane_sampling_options {
  size_t size;
  double temperature;
  int64_t top_k;
  double top_p;
  double min_p;
  int64_t seed;
  /* Step it for each new token. */
  int64_t offset;
  /* For softlane_filter_logits. */
  int64_t min_keep;
  /* Each of these has a value for each row, and takes the place of the number above. */
  const softlane_array* temperatures;
  const softlane_array* top_ks;
  const softlane_array* top_ps;
  const softlane_array* min_ps;
  const softlane_array* seeds;
  const softlane_array* offsets;
  /* The penalties and masks. */
  const softlane_array* logit_bias;
  const softlane_array* history;
  const softlane_array* bitmask;
  double repetition_penalty;
  double frequency_penalty;
  double presence_penalty;
  const softlane_array* repetition_penalties;
  const softlane_array* frequency_penalties;
  const softlane_array* presence_penalties;
} softlane_sampling_options;
#define SOFTLANE_SAMPLING_DEFAULTS                                                              \
  {                                                                                             \
    sizeof(softlane_sampling_options), 1.0, 0, 1.0, 0.0, 0, 0, 1, NULL, NULL, NULL, NULL, NULL, \
        NULL, NULL, NULL, NULL, 1.0, 0.0, 0.0, NULL, NULL, NULL                                 \
  }

/* `token` is int64, and `logprob` may be null. */
softlane_status softlane_sample(const softlane_array* logits, const softlane_array* token,
                                const softlane_array* logprob,
                                const softlane_sampling_options* options, void* stream);
softlane_status softlane_filter_logits(const softlane_array* logits, const softlane_array* out,
                                       const softlane_sampling_options* options, void* stream);
/* k is the last dim of the results. Of the options it takes only the temperature. */
softlane_status softlane_top_logprobs(const softlane_array* logits, const softlane_array* values,
                                      const softlane_array* indices,
                                      const softlane_sampling_options* options, void* stream);

/* An output layer for decoding. It has its own copy of the weight and the bias. */
typedef struct softlane_decoding_head softlane_decoding_head;

typedef struct softlane_decoding_options {
  size_t size;
  double scale;
  /* 0 means no cap. */
  double softcap;
  /* If it is not 0, the head reads your weight, which must then stay and never change. */
  int64_t borrows_weight;
} softlane_decoding_options;
#define SOFTLANE_DECODING_DEFAULTS \
  { sizeof(softlane_decoding_options), 1.0, 0.0, 0 }

/* Sets `*head`, unless it fails. `bias` may be null. */
softlane_status softlane_decoding_head_create(softlane_decoding_head** head,
                                              const softlane_array* weight,
                                              const softlane_array* bias,
                                              const softlane_decoding_options* options,
                                              void* stream);
/* `head` may be null. */
void softlane_decoding_head_destroy(softlane_decoding_head* head);
softlane_status softlane_decoding_head_logits(const softlane_decoding_head* head,
                                              const softlane_array* hidden,
                                              const softlane_array* out, void* stream);
softlane_status softlane_decoding_head_top_logits(const softlane_decoding_head* head,
                                                  const softlane_array* hidden,
                                                  const softlane_array* values,
                                                  const softlane_array* indices, void* stream);
softlane_status softlane_decoding_head_sample(
    const softlane_decoding_head* head, const softlane_array* hidden, const softlane_array* token,
    const softlane_array* logprob, const softlane_sampling_options* options, void* stream);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size,readability-identifier-naming) */

#endif
