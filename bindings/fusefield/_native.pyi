from collections.abc import Sequence

def getenv(name: str, /) -> str | None: ...
def draw_uniform(address: int, count: int, seed: int, first: int, stride: int, /) -> None: ...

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
        starts_early: bool,
        n_tensor_maps: int,
        /,
    ) -> None: ...

class Plan:
    def __init__(self, gpu: Gpu, launches: Sequence[Launch], /) -> None: ...
    def run(self, stream: int, values: tuple[int, ...], /) -> None: ...
