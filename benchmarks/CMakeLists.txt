# `make bench` builds the one for its CPU.
foreach(isa IN LISTS SOFTLANE_ISAS)
  add_executable(time_products_${isa} EXCLUDE_FROM_ALL $<TARGET_OBJECTS:time_products_${isa}_${isa}>)
  softlane_add_for_isa(time_products_${isa} ${isa}
    "${SOFTLANE_FLAGS_${isa}};${SOFTLANE_PRODUCT_FLAGS_${isa}}" time_products.cpp)
  set_target_properties(time_products_${isa}_${isa} PROPERTIES EXCLUDE_FROM_ALL ON)
  target_link_libraries(time_products_${isa} PRIVATE softlane::ops)
endforeach()
