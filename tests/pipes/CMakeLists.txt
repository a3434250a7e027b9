tutti_unit_test(pipe_test)
