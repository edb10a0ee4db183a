// The runtime of a build without CUDA.
#include "cuda/runtime.h"

namespace softlane::cuda {

const Availability& availability() {
  static const Availability absent{nullptr, 0, "not built, because " SOFTLANE_WHY_NO_CUDA};
  return absent;
}

}  // namespace softlane::cuda
