pkg_check_modules(jansson REQUIRED IMPORTED_TARGET jansson)

add_executable(faults_test scenario.c insight.c loss.c mismatch.c stall.c)
target_link_libraries(faults_test PRIVATE harness PkgConfig::jansson)
target_compile_options(faults_test PRIVATE -fno-strict-aliasing)
add_dependencies(faults_test tutti_tool)
tutti_test(faults COMMAND faults_test -j 12)
tutti_test(faults_among_threads LABELS threaded COMMAND faults_test *_among_threads abort_two_* late_timeout)

add_executable(survive ${PROJECT_SOURCE_DIR}/examples/survive.c)
target_link_libraries(survive PRIVATE tutti)
tutti_test(example_survive COMMAND survive)
