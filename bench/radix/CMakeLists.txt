add_executable(radix_bench expected.c radix.c wire.c)
target_link_libraries(radix_bench PRIVATE harness tools_common)
