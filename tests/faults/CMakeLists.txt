add_executable(faults_test scenario.c insight.c loss.c mismatch.c namespace.c recovery.c stall.c surroundings.c)
# Static, since a GPU machine that runs a copied build may lack the library.
target_link_libraries(faults_test PRIVATE harness libjansson.a)
target_compile_options(faults_test PRIVATE -fno-strict-aliasing)
add_dependencies(faults_test tutti_tool)
tutti_test(faults COMMAND faults_test -j 20)
tutti_test(faults_among_threads LABELS threaded COMMAND faults_test -j 6 *_among_threads abort_two_* late_timeout)

tutti_unit_test(verdict_test)
tutti_unit_test(agreement_test LABELS unsanitized)
target_compile_options(agreement_test PRIVATE -fno-strict-aliasing)

add_executable(recorder_cost recorder_cost.c)
target_link_libraries(recorder_cost PRIVATE tutti_core)

add_executable(survive ${PROJECT_SOURCE_DIR}/examples/survive.c)
target_link_libraries(survive PRIVATE tutti)
tutti_test(example_survive COMMAND survive)

add_executable(chaos_test chaos.c model.c namespace.c player.c starve.c)
target_link_libraries(chaos_test PRIVATE harness)
tutti_test(random_programs LABELS threaded COMMAND chaos_test -f none -r 6 -j 6 -n 5)
tutti_test(random_programs_long LABELS long COMMAND chaos_test -f none -x 100 -r 30 -j 10)
tutti_test(chaos COMMAND chaos_test -f kill,kill-at-init,pause,stop,abort,mismatch -r 16 -j 16)
tutti_test(chaos_shortage LABELS long COMMAND chaos_test -f descriptors,memory -r 24 -j 8)
tutti_test(chaos_network LABELS long COMMAND chaos_test -f blip,partition -r 8 -j 8)

add_executable(recovery_test chaos_recovery.c namespace.c)
target_link_libraries(recovery_test PRIVATE harness)
tutti_test(chaos_recovery LABELS unsanitized COMMAND recovery_test -r 24 -j 4)
tutti_test(chaos_recovery_of_many LABELS long unsanitized COMMAND recovery_test -a -n 48 -r 2)
tutti_test(chaos_recovery_from_partition LABELS long COMMAND recovery_test -p -n 7 -r 3 -j 3)

include(../standin/standin.cmake)
tutti_standin_test(faults_on_gpu cuda LABELS long COMMAND faults_test -d cuda -1 -j 8)
tutti_standin_test(faults_on_several_gpus cuda ENVIRONMENT STANDIN_DEVICES=5 LABELS long
    COMMAND faults_test -d cuda -1 -j 8 late_* leave_when_done* kill_small recover_from_three group_fails_midway *_without_waiting)
tutti_standin_test(chaos_recovery_on_gpu cuda LABELS long unsanitized COMMAND recovery_test -d cuda -n 3 -r 2 -j 2)
tutti_standin_test(chaos_on_gpu cuda LABELS long COMMAND chaos_test -d cuda -f none,kill,abort,mismatch -n 3 -r 8 -j 4)
