include(../standin/standin.cmake)

tutti_embed_kernels(device_test_images device_test_inline.c)
add_executable(device_test device_test.c device_harness.c gin_test.c)
target_link_libraries(device_test PRIVATE device_test_images harness)

# The same kernels linked with the bitcode, as ir-device/O0.ptx, ir-device/O2.gfx942 and so on.
set(architectures ptx ${TUTTI_AMD_ARCHITECTURES})
list(FILTER architectures EXCLUDE REGEX generic)
foreach(architecture ${architectures})
    set(bitcode ${PROJECT_BINARY_DIR}/lib/librccl_device.bc)
    if(architecture STREQUAL ptx)
        set(bitcode ${PROJECT_BINARY_DIR}/lib/libnccl_device.bc)
    endif()
    foreach(level O0 O2)
        set(image ${CMAKE_CURRENT_BINARY_DIR}/${level}.${architecture})
        tutti_device_image(${image} ${CMAKE_CURRENT_SOURCE_DIR}/device_test_kernels.c ${architecture}
            -${level} -Xclang -mlink-builtin-bitcode -Xclang ${bitcode})
        list(APPEND linked_images ${image})
    endforeach()
endforeach()
add_custom_target(device_test_linked DEPENDS ${linked_images})
add_dependencies(device_test_linked device_bitcode)
add_dependencies(device_test device_test_linked)

tutti_test(device_api_on_host COMMAND device_test)
foreach(gpu cuda gfx942 gfx1100)
    string(REGEX REPLACE gfx.* hip vendor ${gpu})
    foreach(case peer_pointer/3_processes coop/1_threads lsa_barrier/4_threads gin/* host_calls/2_threads)
        cmake_path(GET case PARENT_PATH group)
        tutti_standin_test(device_api_${group}_${gpu} ${gpu} ENVIRONMENT STANDIN_THREADS=256
            COMMAND device_test -d ${vendor} ${case})
    endforeach()
endforeach()

find_program(PYTEST pytest HINTS ${PROJECT_SOURCE_DIR}/.venv/bin)
tutti_test(device_api_pytest LABELS long unsanitized
    COMMAND ${CMAKE_COMMAND} -E env RCCL_BUILD=${PROJECT_BINARY_DIR} ${PYTEST} -rs ${CMAKE_CURRENT_SOURCE_DIR})
