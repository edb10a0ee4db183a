#include "torch_abi.h"

#include <map>
#include <string>

#include "core/message.h"
#include "core/os.h"
#include "cpu/threads.h"

namespace softlane::python::torch {

Abi abi{};

namespace {

class TorchThreads final : public ThreadPool {
 public:
  int size() const override {
    std::uint32_t count = 1;
    abi.get_num_threads(&count);
    return static_cast<int>(count);
  }

  void run(int count, Task task, void* state) override {
    std::pair work(task, state);
    const auto run_some = [](std::int64_t first, std::int64_t end, void* pointer) {
      const auto& [own_task, own_state] = *static_cast<std::pair<Task, void*>*>(pointer);
      for (; first < end; ++first) own_task(own_state, static_cast<int>(first));
    };
    abi.parallel_for(0, count, 1, run_some, &work);
  }
};

/// Scratch from PyTorch's allocator, which orders it on the current stream and has a pool for each
/// graph. Its blocks are aligned to 512 bytes.
class TorchScratch final : public std::pmr::memory_resource {
 public:
  explicit TorchScratch(int device) : device_(device) {}

 private:
  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    const auto doubles = static_cast<std::int64_t>(bytes / sizeof(double) + 1);
    const std::int64_t stride = 1;
    Handle tensor = nullptr;
    abi.empty_strided(1, &doubles, &stride, abi.dtypes[static_cast<int>(DType::kFloat64)], abi.cuda,
                      device_, &tensor);
    const void* data = nullptr;
    if (tensor == nullptr || abi.get_const_data_ptr(tensor, &data) != 0) throw std::bad_alloc();
    tensors_[data] = tensor;
    return const_cast<void*>(data);
  }

  void do_deallocate(void* data, std::size_t /*bytes*/, std::size_t /*alignment*/) override {
    abi.delete_tensor(tensors_.extract(data).mapped());
  }

  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  int device_;
  std::map<const void*, Handle> tensors_;
};

}  // namespace

void connect(const char* path, const nb::capsule& exchange) {
  const auto find = [&]<class Function>(Function& function, const std::string& name) {
    function = reinterpret_cast<Function>(os::find_loaded(path, name));
    if (function == nullptr)
      core::fail<Error>("softlane.torch", "PyTorch has no ", name, "; install 2.11 or later");
  };
  const auto constant = [&](const std::string& name) {
    std::int32_t (*function)() = nullptr;
    find(function, "aoti_torch_" + name);
    return function();
  };
  for (std::size_t i = 0; i < abi.dtypes.size(); ++i) {
    abi.dtypes[i] = constant("dtype_" + core::text(static_cast<DType>(i)));
  }
  abi.cpu = constant("device_type_cpu");
  abi.cuda = constant("device_type_cuda");
  find(abi.get_num_threads, "torch_get_num_threads");
  find(abi.parallel_for, "torch_parallel_for");
  find(abi.get_dim, "aoti_torch_get_dim");
  find(abi.get_sizes, "aoti_torch_get_sizes");
  find(abi.get_strides, "aoti_torch_get_strides");
  find(abi.get_dtype, "aoti_torch_get_dtype");
  find(abi.get_device_type, "aoti_torch_get_device_type");
  find(abi.get_device_index, "aoti_torch_get_device_index");
  find(abi.get_const_data_ptr, "torch_get_const_data_ptr");
  find(abi.delete_tensor, "aoti_torch_delete_tensor_object");
  find(abi.empty_strided, "aoti_torch_empty_strided");
  find(abi.check, "aoti_torch_check");
  find(abi.library_init_impl, "aoti_torch_library_init_impl");
  find(abi.library_impl, "aoti_torch_library_impl");
  find(abi.delete_library, "aoti_torch_delete_library_object");
  abi.to_python =
      reinterpret_cast<decltype(abi.to_python)>(os::find_loaded(path, "torch_tensor_to_pyobject"));
#if defined(__GLIBCXX__) || defined(__APPLE__)
  for (const bool is_cuda : {false, true}) {
    for (const bool is_log : {false, true}) {
      const auto own = [&](const std::string& suffix, const char* arguments) {
        const std::string name = (is_log ? "_log_softmax" : "_softmax") + suffix;
        const std::string mangled = (is_cuda ? "_ZN2at4cuda" : "_ZN2at3cpu") +
                                    core::text(name.size()) + name + "ERNS_6TensorERKS1_" +
                                    arguments;
        return os::find_loaded(path, mangled);
      };
      abi.own_kernels.at(is_cuda ? 1 : 0).at(is_log ? 1 : 0) = {
          reinterpret_cast<decltype(OwnKernels::forward)>(own("_out", "lb")),
          reinterpret_cast<decltype(OwnKernels::backward)>(
              own("_backward_data_out", "S4_lN3c1010ScalarTypeE"))};
    }
  }
#endif

  // A later major version comes with the earlier ones chained behind it.
  abi.exchange = static_cast<const ExchangeApi*>(exchange.data("dlpack_exchange_api"));
  while (abi.exchange != nullptr && abi.exchange->major_version != 1)
    abi.exchange = abi.exchange->previous;
  if (abi.exchange == nullptr || abi.exchange->borrow == nullptr) {
    core::fail<Error>("softlane.torch",
                      "this PyTorch does not have version 1 of DLPack's exchange API");
  }
  cpu::lend_threads(*context_for({}).threads);
}

Context context_for(Device device) {
  static TorchThreads threads;
  Context context{.threads = &threads};
  if (device.type != DeviceType::kCuda) return context;
  thread_local std::map<int, TorchScratch> scratch;
  context.gpu_memory = &scratch.try_emplace(device.index, device.index).first->second;
  if (abi.exchange->current_stream(nb::device::cuda::value, device.index, &context.stream) != 0) {
    core::fail<DeviceError>("softlane.torch", "PyTorch has no current stream on ", device);
  }
  return context;
}

}  // namespace softlane::python::torch
