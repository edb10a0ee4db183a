/* Decodes greedily with an output layer, from a made-up model whose hidden state is the row of the
 * weight that belongs to the next token. A penalty keeps it from repeating itself.
 *
 *   cc -std=c99 decode.c $(pkg-config --cflags --libs softlane) */
#include <softlane/c_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { kClasses = 32000, kFeatures = 128, kSteps = 8 };
static float weights[kClasses][kFeatures];

static void check(softlane_status status) {
  if (status == SOFTLANE_OK) return;
  fprintf(stderr, "%s\n", softlane_last_error());
  exit(1);
}

int main(void) {
  const int64_t shape[] = {kClasses, kFeatures};
  int64_t tokens[kSteps + 1] = {0};
  int64_t length = 1;
  const softlane_array weight = {weights, SOFTLANE_FLOAT32, 2, shape, NULL, SOFTLANE_CPU, 0};
  const softlane_array history = {tokens, SOFTLANE_INT64, 1, &length, NULL, SOFTLANE_CPU, 0};
  softlane_array hidden = {NULL, SOFTLANE_FLOAT32, 1, &shape[1], NULL, SOFTLANE_CPU, 0};
  softlane_array next = {NULL, SOFTLANE_INT64, 0, NULL, NULL, SOFTLANE_CPU, 0};
  for (int c = 0; c < kClasses; ++c) {
    for (int i = 0; i < kFeatures; ++i) weights[c][i] = (float)(rand() % 201 - 100) / 100;
  }

  softlane_decoding_head* head = NULL;
  check(softlane_decoding_head_create(&head, &weight, NULL, NULL, NULL));
  softlane_sampling_options options = SOFTLANE_SAMPLING_DEFAULTS;
  options.temperature = 0;
  options.history = &history;
  options.repetition_penalty = 1.3;
  for (; length <= kSteps; ++length) {
    hidden.data = weights[tokens[length - 1] + 1];
    next.data = &tokens[length];
    check(softlane_decoding_head_sample(head, &hidden, &next, NULL, &options, NULL));
    printf("%d ", (int)tokens[length]);
  }
  printf("\n");
  softlane_decoding_head_destroy(head);
  return 0;
}
