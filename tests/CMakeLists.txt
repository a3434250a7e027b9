find_package(PkgConfig REQUIRED)
pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
include_directories(.)

# tutti_test(NAME [LABELS ...] [TIMEOUT seconds] COMMAND ...) registers a test; exit status 77 is a skip.
# Labels: "threaded" tests also run under TSan, "long" ones only in CI, "unsanitized" ones in no sanitizer build.
function(tutti_test name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" TIMEOUT "LABELS;COMMAND")
    if(NOT arg_TIMEOUT)
        set(arg_TIMEOUT 180)
    endif()
    add_test(NAME ${name} COMMAND ${arg_COMMAND})
    set_tests_properties(${name} PROPERTIES LABELS "${arg_LABELS}" TIMEOUT ${arg_TIMEOUT} SKIP_RETURN_CODE 77)
endfunction()

# tutti_output_test(NAME STATUS REGEX TARGET [ARGUMENT...]) requires both that exit status and output that matches.
function(tutti_output_test name status regex target)
    tutti_test(${name}
        COMMAND ${PROJECT_SOURCE_DIR}/tests/harness/expect ${status} ${regex} $<TARGET_FILE:${target}> ${ARGN})
endfunction()

# tutti_unit_test(NAME [LABELS ...]) builds NAME.c against the library's internals and cmocka, and registers it.
function(tutti_unit_test name)
    add_executable(${name} ${name}.c)
    target_link_libraries(${name} PRIVATE tutti_core PkgConfig::cmocka)
    tutti_test(${name} ${ARGN} COMMAND ${name})
endfunction()

add_subdirectories()
