// The runtime of a build without CUDA.
#include "cuda/runtime.h"

namespace softlane::cuda {

const Availability& availability() {
  static const Availability absent{nullptr, 0,
                                   "not built; install softlane where nvcc is on the PATH"};
  return absent;
}

}  // namespace softlane::cuda
