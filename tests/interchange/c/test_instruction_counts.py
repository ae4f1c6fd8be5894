"""The emulator's counts are exact, and hold for layers that no benchmark has."""

import numpy as np
import pytest
import unicorn

from benchmarks.cortex_m4 import EmulatedModel
from benchmarks.microcontroller import SAMPLE_COUNT, count_equal_outputs, export_model, measure_prediction
from tests.compiler.int8.support import write_model

pytestmark = pytest.mark.firmware

#: The layers after a 12 x 20 x 20 input, and the most instructions for each multiply-add or compared code.
CASES = {
    "3 x 3": ("conv2d filters=30 kernel_size=3,3 padding=same q=B", 20 * 20 * 30 * 9 * 12, 1.2),
    "7 x 7": ("conv2d filters=32 kernel_size=7,7 stride=2,2 q=B", 7 * 7 * 32 * 49 * 12, 1.2),
    "5 x 5 depthwise": ("conv2d filters=12 groups=12 kernel_size=5,5 q=B", 16 * 16 * 12 * 25, 3.5),
    "maximum": ("conv2d filters=10 kernel_size=1,1 q=B; z pooling2d pooling=max pool_size=3,3", 77_160, 4.5),
}


@pytest.mark.parametrize("name", CASES)
def test_a_layer_gives_the_codes_of_the_host_in_few_instructions(name, tmp_path):
    layers, operation_count, max_ratio = CASES[name]
    text = f"x input input_shape=12:20:20 q=A; y {layers}"
    ini, _ = write_model(tmp_path, text, "save_path=int8.safetensors")
    directory = export_model(ini, tmp_path)
    assert count_equal_outputs(directory, ini) == SAMPLE_COUNT
    device = EmulatedModel(directory, ["model_predict_int8"])
    device.predict_codes([0] * 12 * 20 * 20)
    assert device.count_instructions() <= max_ratio * operation_count


def test_counting_by_block_equals_counting_each_instruction(tmp_path):
    text = "x input input_shape=1:1:30 q=A; y fully_connected unit=9 q=B"
    device = EmulatedModel(
        export_model(write_model(tmp_path, text, "save_path=int8.safetensors")[0], tmp_path)
    )
    addresses = []
    device.cpu.hook_add(unicorn.UC_HOOK_CODE, lambda cpu, address, size, _: addresses.append(address))
    device.cpu.ctl_flush_tb()
    count = measure_prediction(device).instruction_count
    assert sum(device.count_by_function().values()) == count
    # Unicorn's hook misses the instructions that an IT block skips, which end within 16 bytes of the IT.
    code, missed = device.read_array(0, "<u2", len(device.counts)), device.counts.astype(np.int64)
    np.subtract.at(missed, np.array(addresses) // 2, 1)
    is_it = (code >> 8 == 0xBF) & (code & 0xF != 0)
    assert missed.min() == 0 and all(is_it[index - 7 : index].any() for index in np.flatnonzero(missed))
