file(GLOB sources CONFIGURE_DEPENDS *.c)
add_library(kvcal SHARED ${sources})
target_link_libraries(kvcal PRIVATE kvcal_cache)
target_link_options(kvcal PRIVATE LINKER:-z,defs,--as-needed,--exclude-libs,ALL)

# pip's wheel holds the library alone, inside the Python package.
if(SKBUILD)
  install(TARGETS kvcal DESTINATION kvcal)
  return()
endif()

set_target_properties(kvcal PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
file(RELATIVE_PATH to_includes ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(kvcal.pc.in kvcal.pc @ONLY)
install(TARGETS kvcal)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/ TYPE INCLUDE)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/kvcal.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
