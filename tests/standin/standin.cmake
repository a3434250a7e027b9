# tutti_standin_test(NAME cuda|ARCHITECTURE [ENVIRONMENT VARIABLE=VALUE...] ...) is tutti_test on a stand-in.
# An AMD architecture that is not being built gets no test.
function(tutti_standin_test name gpu)
    cmake_parse_arguments(PARSE_ARGV 2 arg "" TIMEOUT "ENVIRONMENT;LABELS;COMMAND")
    set(vendor hip)
    set(cumem NCCL_CUMEM_ENABLE=1) # whichever Linux runs the tests
    if(gpu STREQUAL cuda)
        set(vendor cuda)
        set(cumem)
    elseif(NOT gpu IN_LIST TUTTI_AMD_ARCHITECTURES)
        return()
    endif()
    tutti_test(${name} LABELS ${arg_LABELS} TIMEOUT "${arg_TIMEOUT}" COMMAND ${arg_COMMAND})
    set_property(TEST ${name} PROPERTY ENVIRONMENT LD_LIBRARY_PATH=${PROJECT_BINARY_DIR}/tests/standin-${vendor}
        TUTTI_DEVICE=${vendor} STANDIN_ARCHITECTURE=${gpu} ${cumem} ${arg_ENVIRONMENT})
endfunction()
