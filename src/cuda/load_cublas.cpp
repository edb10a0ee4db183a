// cuBLAS is not linked: it is hundreds of megabytes, and a machine without a GPU may not have it.
#include <dlfcn.h>

#include "core/message.h"
#include "cuda/cublas.h"

namespace softlane::cuda::cublas {

void* find(const char* name) {
  for (const char* path : {SOFTLANE_CUBLAS, SOFTLANE_CUDA_LIBRARIES "/" SOFTLANE_CUBLAS}) {
    void* const library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (void* const found = library != nullptr ? dlsym(library, name) : nullptr) return found;
  }
  core::fail<DeviceError>(
      "matmul", SOFTLANE_CUBLAS " could not be loaded; put its folder in LD_LIBRARY_PATH");
}

}  // namespace softlane::cuda::cublas
