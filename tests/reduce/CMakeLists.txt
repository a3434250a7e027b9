add_library(reduce_cases OBJECT cases.c reference.c)
target_link_libraries(reduce_cases PUBLIC tutti_core)

add_executable(reduce_levels reduce_levels.c)
target_link_libraries(reduce_levels PRIVATE reduce_cases)
set(levels conversion portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    list(APPEND levels avx2 avx512)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    list(APPEND levels neon)
endif()
foreach(level ${levels})
    tutti_test(reduce_${level} COMMAND reduce_levels ${level})
endforeach()

# Other processors run NEON in an emulator. It is built when the test runs, which keeps it out of every other build.
if(NOT neon IN_LIST levels)
    tutti_test(reduce_neon LABELS long unsanitized COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/emulate-neon)
endif()

tutti_embed_kernels(combine_images combine_kernel.c)
add_executable(combine_device combine_device.c)
target_link_libraries(combine_device PRIVATE reduce_cases combine_images)
include(../standin/standin.cmake)
tutti_standin_test(combine_device cuda COMMAND combine_device)

add_executable(windows_test windows_test.c one_sided_cases.c)
target_link_libraries(windows_test PRIVATE harness)
tutti_test(windows_host LABELS threaded COMMAND windows_test -j 3 -d host)
tutti_standin_test(windows_cuda cuda COMMAND windows_test -j 3 -d cuda)
tutti_standin_test(windows_cuda_4_gpus cuda ENVIRONMENT STANDIN_DEVICES=4 LABELS long
    COMMAND windows_test -j 3 -d cuda)
tutti_standin_test(windows_hip gfx942 LABELS long COMMAND windows_test -j 3 -d hip)

set(puts_between_hosts windows_test -j 3 -d host long_puts* signals_outlast* receiver_*)
tutti_test(windows_over_ucx LABELS long COMMAND ${puts_between_hosts})
set_property(TEST windows_over_ucx APPEND PROPERTY ENVIRONMENT NCCL_NET=UCX UCX_TLS=tcp UCX_NET_DEVICES=lo)
tutti_test(windows_over_a_plugin LABELS long COMMAND ${puts_between_hosts})
set_property(TEST windows_over_a_plugin APPEND PROPERTY ENVIRONMENT
    NCCL_NET_PLUGIN=${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libnccl-net-test12.so)
