# One program under eleven names. It tells its collective from the name that it was run by.
file(GLOB kernels CONFIGURE_DEPENDS kernels/*.c)
tutti_embed_kernels(perf_kernels ${kernels})

file(GLOB sources CONFIGURE_DEPENDS *.c)
add_executable(all_reduce_perf ${sources})
target_include_directories(all_reduce_perf SYSTEM PRIVATE ${JANSSON_INCLUDE_DIR})
target_link_libraries(all_reduce_perf PRIVATE tools_common perf_kernels ${JANSSON_LIBRARY})

foreach(name all_gather broadcast reduce reduce_scatter alltoall alltoallv gather scatter sendrecv hypercube)
    add_custom_command(TARGET all_reduce_perf POST_BUILD
        COMMAND ${CMAKE_COMMAND} -E create_symlink all_reduce_perf ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${name}_perf)
endforeach()
