# Everything below the exported calls. The libraries, the tools and the unit tests link it.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
    base/*.c bootstrap/*.c core/*.c diag/*.c gpu/*.c host/*.c launch/*.c mem/*.c plan/*.c rma/*.c
    topo/*.c transport/*.c)
add_library(tutti_core STATIC ${core_sources})
target_include_directories(tutti_core PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tutti_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)

# Only PMIx's header is needed: its library is opened at run time.
find_package(PkgConfig REQUIRED)
pkg_check_modules(pmix REQUIRED pmix)
list(TRANSFORM pmix_INCLUDE_DIRS PREPEND -isystem)
set_source_files_properties(launch/pmix.c PROPERTIES COMPILE_OPTIONS "${pmix_INCLUDE_DIRS}")

add_subdirectories()
