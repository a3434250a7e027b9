# A user's project, which finds an installed Tutti under each of its names.
cmake_minimum_required(VERSION 3.22)
project(consumer C)

find_package(tutti 0.1 CONFIG REQUIRED)
find_package(NCCL 2.28 CONFIG REQUIRED)
find_package(rccl CONFIG REQUIRED)
find_package(RCCL CONFIG REQUIRED)
foreach(target tutti::tutti NCCL::nccl roc::rccl)
    string(REGEX REPLACE ".*:" "with_" program ${target})
    add_executable(${program} ../../../examples/all_reduce.c)
    target_link_libraries(${program} PRIVATE ${target})
endforeach()
