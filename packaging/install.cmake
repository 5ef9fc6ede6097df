# What is installed beside libkvcal and the CUDA plug-in, and the packages that hold it all.
install(TARGETS kvcal-mpi)

# Laid out as in the checkout, so that the manual's links and commands hold.
set(shared_folder ${CMAKE_INSTALL_DATADIR}/kvcal)
install(FILES README.md CHANGELOG.md DESTINATION ${shared_folder})
install(DIRECTORY data docs examples jobs DESTINATION ${shared_folder})
install(DIRECTORY slurm DESTINATION ${shared_folder} USE_SOURCE_PERMISSIONS)
install(FILES results/README.md DESTINATION ${shared_folder}/results)
install(DIRECTORY results/examples DESTINATION ${shared_folder}/results)

add_executable(write-manual-page src/manual_page.c)
target_link_libraries(write-manual-page PRIVATE kvcal_job)
target_compile_definitions(write-manual-page PRIVATE KVCAL_DESCRIPTION="${PROJECT_DESCRIPTION}")
add_custom_command(OUTPUT kvcal-mpi.1 COMMAND write-manual-page > kvcal-mpi.1 DEPENDS write-manual-page)
add_custom_target(manual-page ALL DEPENDS kvcal-mpi.1)
install(FILES ${PROJECT_BINARY_DIR}/kvcal-mpi.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)

set(CPACK_GENERATOR TGZ)
set(CPACK_STRIP_FILES ON)
set(CPACK_PACKAGE_CONTACT "The kvcal project")
set(CPACK_PACKAGE_DESCRIPTION "It prices every layer, head and width, spends a budget of bits, memory or KL,
and measures the plan on held-out text.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# Open MPI starts its daemon even for one process.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "openmpi-bin, ca-certificates")
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS libopenblas0-pthread)
set(CPACK_SOURCE_GENERATOR "")
include(CPack)
