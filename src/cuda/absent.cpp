// The runtime of a build without CUDA.
#include "cuda/cublas.h"

namespace softlane::cuda {

const Availability& availability() {
  static const Availability absent{nullptr, 0, "not built, because " SOFTLANE_WHY_NO_CUDA};
  return absent;
}

void* cublas::find(const char* /*name*/) { return nullptr; }

}  // namespace softlane::cuda
