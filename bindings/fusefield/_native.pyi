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
    @property
    def cache_bytes(self) -> int: ...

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

# The CPU back end. Tensors are given by their addresses, and 0 stands for none.

CPU_BLOCK_SIZE: int

def borrow_from(library: str, /) -> bool: ...
def use_avx2(wanted: bool, /) -> bool: ...

class CpuEncoding:
    @staticmethod
    def constant(width: int, value: float, /) -> CpuEncoding: ...
    @staticmethod
    def grid_features(first_feature: int, width: int, /) -> CpuEncoding: ...
    @staticmethod
    def concatenation(children: Sequence[CpuEncoding], /) -> CpuEncoding: ...
    @staticmethod
    def sum(children: Sequence[CpuEncoding], /) -> CpuEncoding: ...
    @staticmethod
    def product(children: Sequence[CpuEncoding], /) -> CpuEncoding: ...
    @staticmethod
    def identity(inputs: Sequence[int], scale: float, offset: float, /) -> CpuEncoding: ...
    @staticmethod
    def frequency(inputs: Sequence[int], n_frequencies: int, /) -> CpuEncoding: ...
    @staticmethod
    def fourier(inputs: Sequence[int], rows: Sequence[Sequence[float]], /) -> CpuEncoding: ...
    @staticmethod
    def triangle_wave(inputs: Sequence[int], n_frequencies: int, /) -> CpuEncoding: ...
    @staticmethod
    def one_blob(inputs: Sequence[int], n_bins: int, edge_period: int, /) -> CpuEncoding: ...
    @staticmethod
    def spherical_harmonics(inputs: Sequence[int], degree: int, /) -> CpuEncoding: ...

class CpuAxis:
    def __init__(self, input: int, low: float, factor: float, /) -> None: ...

class CpuLevel:
    def __init__(
        self,
        scales: Sequence[float],
        strides: Sequence[int],
        n_entries: int,
        hashed: bool,
        first_param: int,
        first_feature: int,
        fade: float,
        /,
    ) -> None: ...

class CpuGrid:
    def __init__(
        self,
        axes: Sequence[CpuAxis],
        levels: Sequence[CpuLevel],
        n_features: int,
        interpolation: str,
        hash: str,
        aligns_corners: bool,
        is_fixed_point: bool,
        is_stochastic: bool,
        /,
    ) -> None: ...

class CpuBlock:
    def __init__(self, first_param: int, n_columns: int, reads_encoding: bool, /) -> None: ...

class CpuLayer:
    def __init__(
        self,
        n_outputs: int,
        row_length: int,
        blocks: Sequence[CpuBlock],
        first_bias: int,
        activation: str,
        gain: float,
        /,
    ) -> None: ...

class CpuBatch:
    def __init__(
        self, x: int, n_samples: int, params: int, n_threads: int, seed: int, first_sample: int, /
    ) -> None: ...

class CpuTargets:
    def __init__(self, loss: str, values: int, pdf: int, n_batch_samples: int, /) -> None: ...

class CpuAdamStep:
    def __init__(
        self,
        reals: Sequence[float],
        matrix: tuple[bool, bool, float, float],
        non_matrix: tuple[bool, bool, float, float],
        has_short_counters: bool,
        is_adabound: bool,
        /,
    ) -> None: ...
    def with_tensors(self, addresses: Sequence[int], n_matrix_params: int, /) -> CpuAdamStep: ...
    def run(self, n_params: int, gradient: int, n_threads: int, /) -> None: ...

class CpuModel:
    def __init__(
        self,
        n_inputs: int,
        n_outputs: int,
        n_planes: int,
        encoding: CpuEncoding,
        grids: Sequence[CpuGrid],
        layers: Sequence[CpuLayer],
        n_network_params: int,
        /,
    ) -> None: ...
    @property
    def n_activations(self) -> int: ...
    def forward(self, batch: CpuBatch, kept: tuple[int, int], outputs: int, /) -> None: ...
    def backward(
        self, batch: CpuBatch, kept: tuple[int, int], upstream: int, dL_dx: int, dL_dparams: int, /
    ) -> None: ...
    def find_gradient(self, batch: CpuBatch, targets: CpuTargets, dL_dparams: int, /) -> float: ...
    def train(
        self, batch: CpuBatch, targets: CpuTargets, adam: CpuAdamStep, /
    ) -> tuple[float, bool]: ...

def cpu_recurrence(
    inputs: Sequence[int], n: int, backwards: bool, outputs: Sequence[int]
) -> None: ...

class CpuMarch:
    def __init__(
        self,
        inputs: Sequence[int],
        shape: Sequence[int],
        step_size: float,
        cone_angle: float,
        n_rays: int,
        n_threads: int,
    ) -> None: ...
    def count(self, limit: int, outputs: Sequence[int]) -> None: ...
    def write(self, tensors: Sequence[int]) -> None: ...

class CpuTriangleTree:
    MAX_NEIGHBOURS: int
    def __init__(self, corners: int, n: int, /) -> None: ...
    def nearest(
        self, points: int, n: int, k: int, triangles: int, feet: int, n_threads: int, /
    ) -> None: ...
    def windings(self, points: int, n: int, results: int, n_threads: int, /) -> None: ...
    def first_hits(
        self, origins: int, directions: int, n: int, triangles: int, n_threads: int, /
    ) -> None: ...
