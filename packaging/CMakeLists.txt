# What `cmake --install` lays down. Every path in it is relative, so that the result can be moved.
include(CMakePackageConfigHelpers)

option(TUTTI_SYSTEM_PACKAGE "Keep files with NCCL's and RCCL's names from shadowing the vendors' own" OFF)

# A wheel installs into its environment's prefix, beside whatever NCCL that has.
if(SKBUILD)
    set(TUTTI_SYSTEM_PACKAGE ON)
    set(run_path " -Wl,-rpath,\${libdir}") # the loader does not search that prefix
endif()
if(TUTTI_SYSTEM_PACKAGE)
    set(headers ${CMAKE_INSTALL_INCLUDEDIR}/tutti)
    set(vendor_libraries ${CMAKE_INSTALL_LIBDIR}/tutti)
    set(vendor_metadata ${vendor_libraries}/share)
    file(CONFIGURE OUTPUT tutti.conf CONTENT "${CMAKE_INSTALL_FULL_LIBDIR}/tutti\n")
    if(NOT SKBUILD)
        install(FILES ${CMAKE_CURRENT_BINARY_DIR}/tutti.conf DESTINATION ${CMAKE_INSTALL_DATADIR}/tutti/ld.so.conf.d)
    endif()
else()
    set(headers ${CMAKE_INSTALL_INCLUDEDIR})
    set(vendor_libraries ${CMAKE_INSTALL_LIBDIR})
    set(vendor_metadata ${CMAKE_INSTALL_LIBDIR})
endif()

# Installs a library with its pkg-config file, and a CMake package that defines NAMESPACE::LIBRARY.
function(install_library library namespace version libraries metadata)
    install(TARGETS ${library} EXPORT ${library} LIBRARY DESTINATION ${libraries} INCLUDES DESTINATION ${headers})
    install(EXPORT ${library} NAMESPACE ${namespace}:: FILE ${library}-targets.cmake
        DESTINATION ${metadata}/cmake/${library})
    file(CONFIGURE OUTPUT ${library}-config.cmake @ONLY
        CONTENT "include(\${CMAKE_CURRENT_LIST_DIR}/@library@-targets.cmake)\n")
    write_basic_package_version_file(${library}-config-version.cmake VERSION ${version} COMPATIBILITY AnyNewerVersion)
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${library}-config.cmake
        ${CMAKE_CURRENT_BINARY_DIR}/${library}-config-version.cmake DESTINATION ${metadata}/cmake/${library})

    foreach(directory libraries headers metadata)
        cmake_path(ABSOLUTE_PATH ${directory} BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE full_${directory})
    endforeach()
    file(RELATIVE_PATH to_libraries ${full_metadata}/pkgconfig ${full_libraries})
    file(RELATIVE_PATH to_headers ${full_metadata}/pkgconfig ${full_headers})
    configure_file(library.pc.in ${library}.pc @ONLY)
    install(FILES ${CMAKE_CURRENT_BINARY_DIR}/${library}.pc DESTINATION ${metadata}/pkgconfig)
endfunction()

file(STRINGS ${PROJECT_SOURCE_DIR}/include/nccl.h api_version REGEX "^#define NCCL_(MAJOR|MINOR|PATCH) ")
list(TRANSFORM api_version REPLACE ".* " "")
list(JOIN api_version . api_version)
install_library(tutti tutti ${PROJECT_VERSION} ${CMAKE_INSTALL_LIBDIR} ${CMAKE_INSTALL_LIBDIR})
install_library(nccl NCCL ${api_version} ${vendor_libraries} ${vendor_metadata})
install_library(rccl roc ${api_version} ${vendor_libraries} ${vendor_metadata})

install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ DESTINATION ${headers})
install(DIRECTORY ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/ DESTINATION ${vendor_libraries} FILES_MATCHING PATTERN "*.bc")
install(TARGETS tutti_tool all_reduce_perf)
install(DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/ TYPE BIN FILES_MATCHING PATTERN "*_perf"
    PATTERN all_reduce_perf EXCLUDE)
install(FILES tutti.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE ${PROJECT_SOURCE_DIR}/README.md TYPE DOC)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/docs ${PROJECT_SOURCE_DIR}/examples TYPE DOC)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The Tutti maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "${PROJECT_DESCRIPTION}")
set(CPACK_PACKAGE_DESCRIPTION "A drop-in for NCCL and RCCL that runs on CPUs, NVIDIA GPUs and AMD GPUs,
with the perf suite and the device API's bitcode.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION libs)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libssl3 | libssl3t64, libhwloc15, libexpat1")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "libucx0")
include(CPack)
