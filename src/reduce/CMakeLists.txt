target_sources(tutti_core PRIVATE reduce.c portable.c)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    target_sources(tutti_core PRIVATE avx2.c avx512.c)
    set_source_files_properties(avx2.c TARGET_DIRECTORY tutti_core PROPERTIES COMPILE_OPTIONS "-mavx2;-mf16c")
    set_source_files_properties(avx512.c TARGET_DIRECTORY tutti_core
        PROPERTIES COMPILE_OPTIONS "-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
    target_sources(tutti_core PRIVATE neon.c)
endif()
