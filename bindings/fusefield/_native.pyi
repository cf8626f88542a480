from collections.abc import Sequence

class Gpu:
    def __init__(self, driver_library: str, index: int, /) -> None: ...
    @property
    def compute_capability(self) -> int: ...
    @property
    def n_multiprocessors(self) -> int: ...
    @property
    def shared_bytes(self) -> int: ...

class Kernel:
    def __init__(self, gpu: Gpu, cubin: bytes, name: str, /) -> None: ...

class Launch:
    def __init__(
        self,
        kernel: Kernel,
        blocks: tuple[int, int],
        threads: int,
        shared_bytes: int,
        arguments: bytes,
        slots: Sequence[tuple[int, int]],
        /,
    ) -> None: ...

class Plan:
    def __init__(self, gpu: Gpu, launches: Sequence[Launch], overlap: bool, /) -> None: ...
    def run(self, stream: int, values: tuple[int, ...], /) -> None: ...
