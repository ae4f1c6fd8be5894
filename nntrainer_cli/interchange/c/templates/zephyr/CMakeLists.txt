# For Zephyr: add the parent of this directory to EXTRA_ZEPHYR_MODULES, or to the west manifest.
zephyr_library_named(@prefix@_library)
zephyr_include_directories(../include)
zephyr_library_sources(
@zephyr_sources@)
# The results depend on these. Never add -ffast-math.
target_compile_options(@prefix@_library PRIVATE @flags@ -Wno-double-promotion)
