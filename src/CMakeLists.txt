# Everything below the exported calls. The libraries, the tools and the unit tests link it.
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
    base/*.c bootstrap/*.c core/*.c diag/*.c gpu/*.c host/*.c mem/*.c plan/*.c topo/*.c transport/*.c)
add_library(tutti_core STATIC ${core_sources})
target_include_directories(tutti_core PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tutti_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)

add_subdirectories()
