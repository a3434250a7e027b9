# Tests call the shared library, as a user does. Their own copy of the core only gives them GPU memory and streams.
add_library(harness STATIC job.c rank.c runner.c)
target_link_libraries(harness PUBLIC tutti tutti_core)

add_executable(runner_test runner_test.c)
target_link_libraries(runner_test PRIVATE harness)
tutti_output_test(runner_notices_failures 1 "HUNG.*1 passed, 3 failed, 0 skipped"
    runner_test -j 4 passes fails crashes hangs)
tutti_output_test(runner_refuses_an_unknown_case 1 "no case .*passe\"" runner_test passes passe)
tutti_output_test(runner_reports_a_skip 0 "SKIPPED: skips.*1 passed, 0 failed, 1 skipped" runner_test passes skips)
tutti_output_test(runner_skips_if_nothing_ran 77 "0 passed, 0 failed, 1 skipped" runner_test skips)
