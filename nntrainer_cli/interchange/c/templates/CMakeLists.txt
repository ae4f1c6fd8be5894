# In your own project: add_subdirectory(THIS_FOLDER), then target_link_libraries(YOURS PRIVATE @prefix@::library).
cmake_minimum_required(VERSION 3.13)
set(library_sources
@cmake_library_sources@)
# The results depend on these. Never add -ffast-math.
set(needed_flags @flags@)
#if PORTABLE

# As an ESP-IDF component. Its build reads this file twice, the first time as a script.
if(ESP_PLATFORM AND (CMAKE_BUILD_EARLY_EXPANSION OR COMPONENT_DIR STREQUAL CMAKE_CURRENT_LIST_DIR))
    idf_component_register(SRCS ${library_sources} INCLUDE_DIRS include)
    target_compile_options(${COMPONENT_LIB} PRIVATE ${needed_flags})
    target_link_libraries(${COMPONENT_LIB} PRIVATE m)
    return()
endif()
#endif

project(@prefix@ C)
add_library(@prefix@_library STATIC ${library_sources})
add_library(@prefix@::library ALIAS @prefix@_library)
set_target_properties(@prefix@_library PROPERTIES OUTPUT_NAME @prefix@)
target_include_directories(@prefix@_library INTERFACE include)
target_compile_options(@prefix@_library PRIVATE ${needed_flags})
target_link_libraries(@prefix@_library PUBLIC @libraries@)

if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
    add_executable(model
@cmake_program_sources@)
    target_compile_options(model PRIVATE ${needed_flags})
    target_link_libraries(model PRIVATE @prefix@_library)
#if WEIGHT_FILE
    configure_file(@weight_file@ @weight_file@ COPYONLY)
#endif
endif()
