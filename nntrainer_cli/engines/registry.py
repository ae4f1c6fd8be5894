"""Which compiled routines carry out each kernel, for one engine."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nntrainer_cli.ops.kernel import Call, Composite, Kernel
from nntrainer_cli.ops.launch import Launch
from nntrainer_cli.ops.tensor import Spec, Tensor
from nntrainer_cli.system.lazy import import_until

Implementation = Callable[..., Launch | Sequence[Launch] | None]


class Work(NamedTuple):
    """How an engine carries out a call. Without launches, the kernel's NumPy body does."""

    launches: tuple[Launch, ...] | None
    scratch: Sequence[Spec]


def temporary(*shape: int, dtype: Any = np.float32) -> Tensor:
    """A tensor that passes a value from one launch of a call to another. It is planned as scratch."""
    return Tensor.new("temporary", "scratch", Spec(shape, dtype))


class Registry:
    """The modules of `package` fill it as they are imported.

    For a kernel, those that `modules_by_op_module` lists for its module are imported first, else `default_modules`.
    """

    def __init__(
        self,
        package: str,
        default_modules: Sequence[str] = (),
        modules_by_op_module: Mapping[str, Sequence[str]] = {},
    ) -> None:
        self._package = package
        self._default_modules = default_modules
        self._modules_by_op_module = modules_by_op_module
        self.implementations: dict[type[Kernel], tuple[Implementation, bool]] = {}

    def implements[F: Implementation](
        self, *kernels: type[Kernel], any_type: bool = False
    ) -> Callable[[F], F]:
        """Register `function(kernel, *inputs, *outputs)`, which takes tensors and returns launches.

        It returns None to leave a call to NumPy. Unless `any_type`, it is asked only for calls in float32.
        """

        def register(function: F) -> F:
            self.implementations.update(dict.fromkeys(kernels, (function, any_type)))
            return function

        return register

    def _implementation(self, kind: type[Kernel]) -> tuple[Implementation | None, bool]:
        first_modules = self._modules_by_op_module.get(
            kind.__module__.rpartition(".")[2], self._default_modules
        )
        import_until(lambda: kind in self.implementations, self._package, first_modules)
        return self.implementations.get(kind, (None, False))

    def supports(self, op_type: type[Kernel]) -> bool:
        """Whether a module implements `op_type`. It imports the modules up to that one, as `work` would."""
        return self._implementation(op_type)[0] is not None

    def work(self, call: Call, *settings: object) -> Work | None:
        """The launches, with their temporaries as scratch. `settings` go to the function before the kernel."""
        # Stand-ins tell the operands apart where a call names one tensor twice.
        tensors = [t and temporary(*t.shape, dtype=t.dtype) for t in (*call.inputs, *call.outputs)]
        launches: list[Launch] = []
        own = call.kernel
        steps = own.steps(*tensors) if isinstance(own, Composite) else [(own, tuple(tensors))]
        for kernel, operands in steps:
            function, any_type = self._implementation(type(kernel))
            found = (
                function(*settings, kernel, *operands) if function and (any_type or call.is_float32) else None
            )
            if found is None:
                return None
            launches += [found] if isinstance(found, Launch) else found
        positions = {tensor.buffer: position for position, tensor in enumerate(tensors) if tensor}
        scratch: list[Spec] = []
        for value in (value for launch in launches for value in launch.arguments.values()):
            if isinstance(value, Tensor) and value.buffer not in positions:
                positions[value.buffer] = len(tensors) + len(scratch)
                scratch.append(value.spec)
        return Work(tuple(launch.by_position(positions) for launch in launches), scratch)
