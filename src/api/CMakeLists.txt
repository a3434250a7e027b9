file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(tutti_api OBJECT ${sources})
target_link_libraries(tutti_api PUBLIC tutti_core)
# exports.txt alone decides what is visible.
set_target_properties(tutti_api PROPERTIES C_VISIBILITY_PRESET default)
target_compile_options(tutti_api PRIVATE -fno-semantic-interposition)

# Each nccl name is also exported with a p in front, for profilers.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS exports.txt)
file(STRINGS exports.txt exports)
foreach(name ${exports})
    string(APPEND visible "${name};\n")
    if(name MATCHES "^nccl")
        string(APPEND visible "p${name};\n")
        string(APPEND aliases "p${name} = ${name};\n")
    endif()
endforeach()
set(script ${CMAKE_CURRENT_BINARY_DIR}/exports.ld)
file(CONFIGURE OUTPUT ${script} CONTENT "${aliases}VERSION { { global:\n${visible}local: *; }; }\n")

# One set of objects under three names. Threads outlive dlclose, hence nodelete. Lazy binding would take
# kilobytes more of a small stack.
foreach(library tutti nccl rccl)
    add_library(${library} SHARED)
    target_link_libraries(${library} PRIVATE tutti_api)
    target_include_directories(${library} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
    target_link_options(${library} PRIVATE ${script} LINKER:-Bsymbolic,-z,nodelete,-z,now,--gc-sections,--as-needed)
    if(NOT TUTTI_SANITIZE)
        target_link_options(${library} PRIVATE LINKER:-z,defs)
    endif()
    set_target_properties(${library} PROPERTIES LINK_DEPENDS ${script})
endforeach()
set_target_properties(nccl PROPERTIES SOVERSION 2)
set_target_properties(rccl PROPERTIES SOVERSION 1)

file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include/*)
foreach(header ${headers})
    configure_file(${PROJECT_SOURCE_DIR}/${header} ${PROJECT_BINARY_DIR}/${header} COPYONLY)
endforeach()
