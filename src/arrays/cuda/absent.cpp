// For a build without CUDA, where no tensor is ever on a GPU.
#include "arrays/cuda/arguments.h"

namespace softlane::arrays::on_gpu {

Kernels find_kernels(DType /*dtype*/) { return {}; }

void* find_in_cublas(const char* /*name*/) { return nullptr; }

}  // namespace softlane::arrays::on_gpu
