// Before 3.14, Python ends a daemon thread that asks for the GIL during shutdown by unwinding its
// stack. That can start inside any call to Python. It would run this module's destructors without
// the GIL, and abort at the first noexcept function. So such a thread waits for the process to end
// at the first frame of this module, as all threads do from 3.14 on.
//
// The linker's --wrap puts this function in place of the one that unwinds the module's frames. Only
// Linux ends a thread in that way.
#include <unwind.h>

#include <chrono>
#include <thread>

#include "array.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names
extern "C" {

_Unwind_Reason_Code __real___gxx_personality_v0(int version, _Unwind_Action actions,
                                                _Unwind_Exception_Class kind,
                                                _Unwind_Exception* exception,
                                                _Unwind_Context* context);

_Unwind_Reason_Code __wrap___gxx_personality_v0(int version, _Unwind_Action actions,
                                                _Unwind_Exception_Class kind,
                                                _Unwind_Exception* exception,
                                                _Unwind_Context* context) {
  while ((actions & _UA_FORCE_UNWIND) != 0 && softlane::python::is_python_exiting()) {
    std::this_thread::sleep_for(std::chrono::hours(1));
  }
  return __real___gxx_personality_v0(version, actions, kind, exception, context);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
