// The DLPack capsules in which other libraries get softlane's arrays.
//
// A library may drop such an array on a thread of its own, as JAX does when a computation ends. The
// deleter then needs the GIL, but Python never gives it out once it has begun to shut down. The
// thread would stop for good, and the library's destructor would wait for it. So from Python's exit
// handlers on, these threads leave the memory to the end of the process.

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>

#include "array.h"
#include "core/os.h"

namespace softlane::python {
namespace {

struct Unversioned {
  static constexpr const char* kName = "dltensor";
  nb::dlpack::dltensor tensor;
  void* context;
  void (*deleter)(Unversioned*);
};

struct Versioned {
  static constexpr const char* kName = "dltensor_versioned";
  std::uint32_t version[2];
  void* context;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  nb::dlpack::dltensor tensor;
};

std::atomic<bool> is_exiting = false;
/// The threads that came to a deleter without the GIL, and have not yet left it.
std::atomic<int> deleting = 0;

void begin_exit() {
  const nb::gil_scoped_release released;
  is_exiting = true;
  while (deleting > 0) std::this_thread::yield();
}

template <class Managed>
void delete_unless_exiting(Managed* pointer) {
  const std::unique_ptr<Managed> outer(pointer);
  auto* const inner = static_cast<Managed*>(outer->context);
  if (holds_gil()) return inner->deleter(inner);
  ++deleting;
  if (!is_exiting) inner->deleter(inner);
  --deleting;
}

/// Does nothing to a capsule of the other kind.
template <class Managed>
void wrap_deleter(const nb::capsule& capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), Managed::kName) == 0) return;
  auto* const outer = new Managed(*static_cast<Managed*>(capsule.data()));
  outer->context = capsule.data();
  outer->deleter = delete_unless_exiting<Managed>;
  PyCapsule_SetPointer(capsule.ptr(), outer);
}

/// Makes a capsule safe to drop on any thread. Only a versioned one can say that it is a copy.
nb::capsule finish_capsule(const nb::capsule& capsule, bool is_copy) {
  constexpr std::uint64_t kIsCopied = 2;
  wrap_deleter<Unversioned>(capsule);
  wrap_deleter<Versioned>(capsule);
  if (is_copy && PyCapsule_IsValid(capsule.ptr(), Versioned::kName) != 0) {
    static_cast<Versioned*>(capsule.data())->flags |= kIsCopied;
  }
  return capsule;
}

}  // namespace

bool holds_gil() {
  // Every Python has it, but not in the stable ABI.
  static const auto check =
      reinterpret_cast<int (*)()>(os::find_loaded(nullptr, "PyGILState_Check"));
  return check != nullptr && check() != 0;
}

bool is_python_exiting() { return is_exiting; }

void define_capsules(nb::module_& module) {
  module.def("finish_capsule", finish_capsule);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(begin_exit));
  // A forked child has none of the other threads.
  os::at_fork(nullptr, nullptr, [] { deleting = 0; });
}

}  // namespace softlane::python
