name: "@prefix@"
build:
  cmake: zephyr
