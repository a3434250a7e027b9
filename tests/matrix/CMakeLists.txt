add_executable(matrix_test forms.c main.c reference.c run.c sweep.c)
target_link_libraries(matrix_test PRIVATE harness)

tutti_test(matrix_processes COMMAND matrix_test --ranks 1,2,3,4,7,8)
tutti_test(matrix_threads LABELS threaded COMMAND matrix_test --ranks 2,3,8 --layout threads,group --sweep smoke -e 4M)
tutti_test(matrix_host_streams LABELS threaded COMMAND matrix_test --ranks 3 --layout threads,group --sweep smoke -S)
tutti_test(matrix_reproducible COMMAND matrix_test --ranks 3,7 --inputs ordered --sweep smoke -e 4M)
tutti_test(matrix_full LABELS long unsanitized COMMAND matrix_test --ranks 1,2,3,4,7,8 --sweep full -e 1M)
tutti_test(matrix_huge LABELS long unsanitized COMMAND matrix_test --sweep huge)
