tutti_embed_kernels(bench_images row_norm.c values.c)
add_executable(gpu_versus versus.c)
target_link_libraries(gpu_versus PRIVATE tools_common bench_images)
configure_file(run ${PROJECT_BINARY_DIR}/bin/gpu_bench COPYONLY)
configure_file(report ${PROJECT_BINARY_DIR}/bin/gpu_report COPYONLY)
configure_file(train.py ${PROJECT_BINARY_DIR}/bin/gpu_train.py COPYONLY)

# The program checks each result before it times it, so this tests both ways to the norm.
include(${PROJECT_SOURCE_DIR}/tests/standin/standin.cmake)
tutti_standin_test(gpu_versus_norm cuda LABELS long unsanitized ENVIRONMENT STANDIN_THREADS=512
    COMMAND gpu_versus -o norm -v bfloat16 -s 16 $<TARGET_FILE:tutti> $<TARGET_FILE:tutti>:unfused)
