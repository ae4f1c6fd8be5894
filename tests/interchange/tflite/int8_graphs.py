"""Int8 TFLite graphs that hypothesis draws, of the operators that are exact under `compute_type = INT8`."""

import math

import numpy as np
from hypothesis import strategies as st

from tests.interchange.tflite.lite import FUSED, SAME, VALID, Lite

#: A typical distance of a code from its zero point. Scales are chosen to keep it, so that few results saturate.
SPREAD = 60
MAX_ELEMENT_COUNT = 3000


class Int8Graph:
    """Each `add_` method takes a tensor's index, adds operators, and returns the index of their result."""

    def __init__(self, draw):
        self.draw, self.lite = draw, Lite()
        self.random = np.random.default_rng(self.draw_integer(0, 2**32))
        self.values = []

    def draw_integer(self, low, high):
        return self.draw(st.integers(low, high))

    def choose(self, *options):
        return self.draw(st.sampled_from(options))

    def get_shape(self, x):
        return tuple(self.lite.tensors[x].shape)

    def get_quantization(self, x):
        quantization = self.lite.tensors[x].quantization
        return float(quantization.scale[0]), int(quantization.zeroPoint[0])

    def draw_quantization(self, scale=0.04):
        """Powers of two make halves common, which the roundings must break alike."""
        scale *= self.random.uniform(0.6, 1.8)
        scale = self.choose(
            scale, 2.0 ** round(math.log2(scale)), scale, 6 / 255 * self.random.uniform(0.995, 1.005)
        )
        return scale, self.choose(int(self.random.integers(-50, 50)), -128, 0)

    def draw_activation(self):
        return {"fusedActivationFunction": self.choose(0, FUSED.RELU, FUSED.RELU6, 0, FUSED.RELU_N1_TO_1)}

    def draw_codes(self, *shape):
        return self.random.integers(-128, 128, shape, np.int8)

    def describe(self, x, shape, quantization, dtype="int8"):
        self.lite.grid(x, dtype, *quantization)
        self.lite.tensors[x].shape = list(shape)
        return x

    def describe_like(self, y, x, shape=None):
        return self.describe(y, self.get_shape(x) if shape is None else shape, self.get_quantization(x))

    def add_constant(self, codes, scales, zero_point=0, axis=0):
        constant = self.lite.tensor("constant")
        self.lite.grid(constant, codes.dtype.name, scales, zero_point, axis)
        return self.lite.fill(constant, codes)

    def add_input(self, shape):
        x = self.lite.tensor(f"x{len(self.lite.inputs)}", shape)
        self.lite.inputs.append(x)
        dtype = self.choose("int8", "float32", "uint8")
        if dtype == "int8":
            return self.describe(x, shape, self.draw_quantization())
        if dtype == "uint8":
            self.describe(x, shape, (0.03, 100), dtype)
        return self.describe(self.lite.QUANTIZE(x), shape, self.draw_quantization())

    def add_output(self, x):
        dtype = self.choose("int8", "float32", "uint8")
        if dtype == "uint8":
            scale, zero_point = self.get_quantization(x)
            return self.describe(self.lite.QUANTIZE(x), self.get_shape(x), (scale, zero_point + 128), dtype)
        if dtype == "float32":
            shape, x = self.get_shape(x), self.lite.DEQUANTIZE(x)
            self.lite.tensors[x].shape = list(shape)
        return x

    def add_weights(self, x, shape, axis=0):
        """Return the weights, a list with the bias if there is one, and the result's quantization."""
        output, count = self.draw_quantization(), shape[axis]
        input_scale, depth = self.get_quantization(x)[0], math.prod(shape) // count
        scales = (
            self.random.uniform(0.3, 1.5, self.choose(count, 1))
            * output[0]
            / input_scale
            / SPREAD
            / depth**0.5
        )
        if self.choose(False, True):
            scales = 2 ** np.round(np.log2(scales))
        weights = self.add_constant(self.draw_codes(*shape), scales, axis=axis)
        codes = self.random.integers(-SPREAD * SPREAD, SPREAD * SPREAD, count, np.int32)
        bias = [self.add_constant(codes, scales * input_scale)] if self.choose(True, True, False) else []
        return weights, bias, output

    def draw_window(self, x, max_dilation):
        """Return the window's size, its dilation, its other options and the result's height and width."""
        padding, axes = self.choose(SAME, VALID), []
        for pixel_count in self.get_shape(x)[1:3]:
            stride, dilation = self.draw_integer(1, 3), self.draw_integer(1, max_dilation)
            size = self.draw_integer(1, 4 if padding == SAME else (pixel_count - 1) // dilation + 1)
            position_count = pixel_count - (padding == VALID) * (size - 1) * dilation
            axes.append((size, dilation, stride, math.ceil(position_count / stride)))
        sizes, dilations, strides, positions = zip(*axes, strict=True)
        options = {"padding": padding, "strideH": strides[0], "strideW": strides[1]} | self.draw_activation()
        return sizes, dilations, options, positions

    def add_convolution(self, x):
        sizes, dilations, options, positions = self.draw_window(x, 2)
        options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
        channel_count = self.get_shape(x)[3]
        if self.choose(False, True):
            multiplier = self.choose(1, 1, 2)
            count = multiplier * channel_count
            weights, bias, output = self.add_weights(x, (1, *sizes, count), 3)
            options["depthMultiplier"] = multiplier
            y = self.lite.DEPTHWISE_CONV_2D(x, weights, *bias, DepthwiseConv2D=options)
        else:
            groups = self.choose(1, 1, math.gcd(channel_count, 6))
            count = groups * self.draw_integer(1, 20 // groups)
            weights, bias, output = self.add_weights(x, (count, *sizes, channel_count // groups))
            y = self.lite.CONV_2D(x, weights, *bias, Conv2D=options)
        return self.describe(y, (1, *positions, count), output)

    def add_transposed_convolution(self, x):
        _, *image, channel_count = self.get_shape(x)
        padding, count = self.choose(SAME, VALID), self.draw_integer(1, 5)
        sizes, strides = ([self.draw_integer(1, limit) for _ in image] for limit in (4, 3))
        shape = [
            (pixel_count - 1) * stride + (size if padding == VALID else 1) + self.draw_integer(0, stride - 1)
            for pixel_count, size, stride in zip(image, sizes, strides, strict=True)
        ]
        weights, bias, output = self.add_weights(x, (count, *sizes, channel_count))
        options = {"padding": padding, "strideH": strides[0], "strideW": strides[1]} | self.draw_activation()
        y = self.lite.TRANSPOSE_CONV([1, *shape, count], weights, x, *bias, TransposeConv=options)
        return self.describe(y, (1, *shape, count), output)

    def add_pooling(self, x):
        sizes, _, options, positions = self.draw_window(x, 1)
        if self.choose(False, False, True):
            sizes, positions, options["padding"] = self.get_shape(x)[1:3], (1, 1), VALID
        operator = getattr(self.lite, self.choose("AVERAGE_POOL_2D", "MAX_POOL_2D"))
        y = operator(x, Pool2D=options | {"filterHeight": sizes[0], "filterWidth": sizes[1]})
        return self.describe_like(y, x, (1, *positions, self.get_shape(x)[3]))

    def add_resizing(self, x):
        _, height, width, channel_count = self.get_shape(x)
        size = [height * self.draw_integer(1, 3), width * self.draw_integer(1, 3)]
        if self.choose(False, True):
            y = self.lite.RESIZE_BILINEAR(x, size, ResizeBilinear={"halfPixelCenters": True})
        else:
            options = {"halfPixelCenters": self.choose(False, True)}
            y = self.lite.RESIZE_NEAREST_NEIGHBOR(x, size, ResizeNearestNeighbor=options)
        return self.describe_like(y, x, (1, *size, channel_count))

    def add_dense(self, x):
        shape, count, keeps_axes = self.get_shape(x), self.draw_integer(1, 20), self.choose(False, True)
        weights, bias, output = self.add_weights(x, (count, shape[-1] if keeps_axes else math.prod(shape)))
        options = {"keepNumDims": keeps_axes} | self.draw_activation()
        y = self.lite.FULLY_CONNECTED(x, weights, *(bias or [-1]), FullyConnected=options)
        return self.describe(y, (*shape[:-1], count) if keeps_axes else (1, count), output)

    def add_arithmetic(self, x):
        shape = self.get_shape(x)
        others = [
            other
            for other in self.values
            if len(own := self.get_shape(other)) == len(shape)
            and all(a in (1, b) for a, b in zip(own, shape, strict=True))
        ]
        if (other := self.choose(*others[::-1], None)) is None:
            own = [self.choose(size, 1) for size in shape][self.draw_integer(0, len(shape) - 1) :]
            other = self.add_constant(self.draw_codes(*own), *self.draw_quantization())
        name, scales = (
            self.choose("Add", "Mul", "Sub"),
            [self.get_quantization(each)[0] for each in (x, other)],
        )
        operands = self.choose((x, other), (other, x))
        y = getattr(self.lite, name.upper())(*operands, **{name: self.draw_activation()})
        return self.describe(
            y, shape, self.draw_quantization(math.prod(scales) * SPREAD if name == "Mul" else sum(scales))
        )

    def add_activation(self, x):
        kind = self.choose(
            "LOGISTIC", "TANH", "SOFTMAX", "HARD_SWISH", "LEAKY_RELU", "ELU", "RELU", "RELU6", "QUANTIZE"
        )
        if (
            kind == "SOFTMAX" and self.get_shape(x)[-1] > 500
        ):  # TFLite Micro aborts where the sum reaches 512.
            kind = "RELU"
        options = {
            "SOFTMAX": {"Softmax": {"beta": 1.0}},
            "LEAKY_RELU": {"LeakyRelu": {"alpha": self.choose(0.1, 0.01, -0.5, 1.5)}},
        }
        fixed = {"LOGISTIC": (1 / 256, -128), "SOFTMAX": (1 / 256, -128), "TANH": (1 / 128, 0)}
        own = self.get_quantization(x)
        other = own if kind == "RELU6" else self.choose(self.draw_quantization(own[0]), own)
        y = getattr(self.lite, kind)(x, **options.get(kind, {}))
        return self.describe(y, self.get_shape(x), fixed.get(kind, other))

    def add_gate(self, x):
        """In float32 the importer would make this one activation."""
        gate = self.describe(self.lite.LOGISTIC(x), self.get_shape(x), (1 / 256, -128))
        return self.describe_like(self.lite.MUL(x, gate, Mul={}), x)

    def add_reduction(self, x):
        shape, keeps_axes = self.get_shape(x), self.choose(False, True)
        axes = sorted(self.draw(st.sets(st.integers(1, len(shape) - 1), min_size=1)))
        keeps_axes |= len(axes) == len(shape) - 1
        kind, own = self.choose("MEAN", "SUM", "REDUCE_MAX"), self.get_quantization(x)
        scale = own[0] * (math.prod(shape[axis] for axis in axes) if kind == "SUM" else 0.5)
        output = own if kind == "REDUCE_MAX" else self.choose(self.draw_quantization(scale), own)
        sizes = [
            1 if axis in axes else size for axis, size in enumerate(shape) if keeps_axes or axis not in axes
        ]
        return self.describe(
            getattr(self.lite, kind)(x, axes, Reducer={"keepDims": keeps_axes}), sizes, output
        )

    def add_reordering(self, x):
        shape = self.get_shape(x)
        order = [0, *self.draw(st.permutations(range(1, len(shape))))]
        sizes = [shape[axis] for axis in order]
        if self.choose(False, True):
            return self.describe_like(self.lite.TRANSPOSE(x, order), x, sizes)
        sizes = self.choose(
            sizes, [1, math.prod(sizes)], [1, math.prod(sizes[:-1]), sizes[-1]], [*sizes, 1, 1][:4]
        )
        return self.describe_like(self.lite.RESHAPE(x, sizes), x, sizes)

    def add_padding(self, x):
        shape = self.get_shape(x)
        widths = [[0, 0], *([self.draw_integer(0, 2), self.draw_integer(0, 1)] for _ in shape[1:])]
        widths[-1] = self.choose([0, 0], widths[-1])
        if self.choose(False, False, True):
            y = self.lite.PADV2(x, widths, self.add_constant(self.draw_codes(1), *self.get_quantization(x)))
        else:
            y = self.lite.PAD(x, widths)
        return self.describe_like(
            y, x, [size + sum(width) for size, width in zip(shape, widths, strict=True)]
        )

    def add_slice(self, x):
        shape = self.get_shape(x)
        starts = [self.draw_integer(0, size // 2) for size in shape]
        sizes = [
            size - start - self.draw_integer(0, (size - 1) // 2)
            for size, start in zip(shape, starts, strict=True)
        ]
        return self.describe_like(self.lite.SLICE(x, starts, sizes), x, sizes)

    def add_split(self, x):
        shape, axis = list(self.get_shape(x)), self.draw_integer(1, len(self.get_shape(x)) - 1)
        count = math.gcd(shape[axis], 6)
        if count == 1:
            return self.describe_like(
                self.lite.STRIDED_SLICE(x, [0] * len(shape), shape, [1] * len(shape), StridedSlice={}), x
            )
        shape[axis] //= count
        parts = self.lite.SPLIT([axis], x, outputs=count, Split={"numSplits": count})
        return self.choose(*[self.describe_like(part, x, shape) for part in parts])

    def add_limit(self, x):
        limit = self.add_constant(self.draw_codes(1), *self.get_quantization(x))
        return self.describe_like(getattr(self.lite, self.choose("MAXIMUM", "MINIMUM"))(x, limit), x)

    def add_concatenation(self, x):
        shape = list(self.get_shape(x))
        other = self.choose(*[each for each in self.values if list(self.get_shape(each)) == shape], None)
        if other is None:
            other = self.add_constant(self.draw_codes(*shape), *self.get_quantization(x))
        else:
            other = self.describe_like(self.lite.QUANTIZE(other), x)
        axis = self.draw_integer(1, len(shape) - 1)
        shape[axis] *= 2
        y = self.lite.CONCATENATION(*self.choose((x, other), (other, x)), Concatenation={"axis": axis})
        return self.describe_like(y, x, shape)

    def add_operator(self, x):
        methods = [self.add_dense, self.add_reduction, self.add_slice, self.add_split, self.add_limit]
        if math.prod(self.get_shape(x)) <= MAX_ELEMENT_COUNT:
            methods += [self.add_arithmetic, self.add_activation] * 2
            methods += [self.add_gate, self.add_reordering, self.add_padding, self.add_concatenation]
            if len(self.get_shape(x)) == 4:
                methods += [self.add_convolution] * 4
                methods += [self.add_pooling, self.add_resizing, self.add_transposed_convolution]
        return methods[self.draw_integer(0, len(methods) - 1)](x)


@st.composite
def draw_int8_file(draw):
    """Return the content of a .tflite file."""
    graph = Int8Graph(draw)
    shape = (1, graph.draw_integer(1, 9), graph.draw_integer(1, 9), graph.choose(3, 1, 4, 8, 18))
    graph.values.append(graph.add_input(shape[: graph.choose(4, 4, 4, 3, 2)]))
    unread = {}
    for _ in range(graph.draw_integer(1, 8)):
        x = graph.choose(*[graph.values[-1]] * 4, *graph.values)
        graph.values.append(graph.add_operator(x))
        unread.pop(x, None)
        unread[graph.values[-1]] = None
    return graph.lite.content(*map(graph.add_output, unread))
