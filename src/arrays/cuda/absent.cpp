// For a build without CUDA, where no tensor is ever on a GPU.
#include "arrays/cuda/arguments.h"

namespace softlane::arrays::on_gpu {

Kernels find_kernels(DType /*dtype*/) { return {}; }

}  // namespace softlane::arrays::on_gpu
