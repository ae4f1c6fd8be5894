# make -C examples/firmware EXPORT=FOLDER [run]: builds FOLDER/firmware.elf, and runs it in that folder.
# The folder is one that `nntrainer export --format c --target portable --prefix model` wrote.
FOLDER = $(abspath $(EXPORT))
# MAIN=keywords.c builds keyword spotting instead, for a part with more flash.
MAIN = main.c
ifeq ($(MAIN),keywords.c)
LDFLAGS = -Wl,--defsym=flash_bytes=256K
endif
PROCESSOR = -mcpu=cortex-m4 -mthumb -mfloat-abi=hard -mfpu=fpv4-sp-d16

firmware:
	$(MAKE) -C $(FOLDER) libmodel.a BUILD=build/m4 CC=arm-none-eabi-gcc AR=arm-none-eabi-ar CFLAGS="$(PROCESSOR) $(CFLAGS)"
	arm-none-eabi-gcc $(PROCESSOR) -Os -Wall -Wextra $(CFLAGS) -I. -I$(FOLDER)/include $(MAIN) board.c $(FOLDER)/libmodel.a \
	    -lm --specs=nano.specs -nostartfiles $(LDFLAGS) -T board.ld -Wl,--gc-sections,--print-memory-usage -o $(FOLDER)/firmware.elf

run: firmware
	cd $(FOLDER) && qemu-system-arm -machine mps2-an386 -display none -monitor none -serial null -nic user,restrict=on \
	    -semihosting-config enable=on,chardev=console -chardev stdio,id=console -kernel firmware.elf </dev/null

.PHONY: firmware run
