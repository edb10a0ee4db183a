add_library(softlane_onnxruntime_ops OBJECT library.cpp operators.cpp run.cpp shapes.cpp)
softlane_compile_settings(softlane_onnxruntime_ops)
softlane_batch(softlane_onnxruntime_ops 4)
target_compile_options(softlane_onnxruntime_ops PRIVATE -O2)
target_compile_definitions(softlane_onnxruntime_ops PRIVATE
  SOFTLANE_WITH_CUDA=$<BOOL:${SOFTLANE_USES_CUDA}>)

add_library(softlane_onnxruntime MODULE)
target_link_libraries(softlane_onnxruntime PRIVATE softlane_onnxruntime_ops softlane::ops)
softlane_hide_libraries(softlane_onnxruntime)
# ONNX Runtime unloads a library with the options that loaded it, while threads still hold scratch
# memory from it.
target_link_options(softlane_onnxruntime PRIVATE
  $<$<PLATFORM_ID:Linux>:LINKER:-z,nodelete,--no-undefined>)
install(TARGETS softlane_onnxruntime DESTINATION softlane COMPONENT python)
install(TARGETS softlane_onnxruntime DESTINATION ${CMAKE_INSTALL_LIBDIR} COMPONENT cpp)
