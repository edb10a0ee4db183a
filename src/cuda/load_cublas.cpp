// cuBLAS is not linked: it is hundreds of megabytes, and a machine without a GPU may not have it.

#include "core/message.h"
#include "core/os.h"
#include "cuda/cublas.h"

namespace softlane::cuda::cublas {

void* find(const char* name) {
  for (const char* path : {SOFTLANE_CUBLAS, SOFTLANE_CUDA_LIBRARIES "/" SOFTLANE_CUBLAS}) {
    void* const library = os::load_library(path);
    if (void* const found = library != nullptr ? os::find_symbol(library, name) : nullptr)
      return found;
  }
  core::fail<DeviceError>(
      "matmul", SOFTLANE_CUBLAS " could not be loaded; put its folder in LD_LIBRARY_PATH");
}

}  // namespace softlane::cuda::cublas
