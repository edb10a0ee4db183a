/* Samples tokens from a tiny language model, whose logits depend only on the last token.
 *
 *   cc -std=c99 sample.c $(pkg-config --cflags --libs softlane) */
#include <softlane/c_api.h>
#include <stdio.h>

enum { kWords = 6 };
static const char* const words[kWords] = {"the", "cat", "dog", "sleeps", "runs", "."};

int main(void) {
  float logits[kWords][kWords] = {{-9, 2, 2, -9, -9, -9},  {-9, -9, -9, 2, 1, -9},
                                  {-9, -9, -9, 1, 2, -9},  {-9, -9, -9, -9, -9, 2},
                                  {-9, -9, -9, -9, -9, 2}, {2, -9, -9, -9, -9, -9}};
  const int64_t shape[] = {kWords};
  int64_t token = kWords - 1;
  softlane_array row = {NULL, SOFTLANE_FLOAT32, 1, shape, NULL, SOFTLANE_CPU, 0};
  const softlane_array next = {&token, SOFTLANE_INT64, 0, NULL, NULL, SOFTLANE_CPU, 0};

  softlane_sampling_options options = SOFTLANE_SAMPLING_DEFAULTS;
  options.temperature = 0.8;
  options.top_p = 0.95;
  options.seed = 2026;
  for (options.offset = 0; options.offset < 16; ++options.offset) {
    row.data = logits[token];
    if (softlane_sample(&row, &next, NULL, &options, NULL) != SOFTLANE_OK) {
      fprintf(stderr, "%s\n", softlane_last_error());
      return 1;
    }
    printf("%s ", words[token]);
  }
  printf("\n");
  return 0;
}
