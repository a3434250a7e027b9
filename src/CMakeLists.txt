# Everything below the exported calls. The libraries, the tools and the unit tests link it.
file(GLOB core_sources CONFIGURE_DEPENDS base/*.c comm/*.c gpu/*.c host/*.c link/*.c plan/*.c)
add_library(tutti_core STATIC ${core_sources})
target_include_directories(tutti_core PUBLIC . ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tutti_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS} m)

add_subdirectories()
