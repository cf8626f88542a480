"""What each generation of GPU allows."""

from fusefield.cuda.launch import Launch, Limits
from fusefield.errors import KernelError

OLDEST = 75

# Every later GPU has all their instructions. That is not so for 9.0, the only one with wgmma.
PORTABLE = (75, 80, 86, 89)

_SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
# Of a T4, an A100, an RTX 3090, an RTX 4090, an H100, a B200 and an RTX 5090.
_CACHE_MIB = {75: 4, 80: 40, 86: 6, 89: 72, 90: 50, 100: 126, 120: 96}
_MAX_BLOCKS = (2**31 - 1, 65535)
_MAX_THREADS = 1024


def limits_of(arch: int, n_multiprocessors: int) -> Limits:
    """With the cache of a well-known GPU of that generation."""
    return Limits(arch, n_multiprocessors, _SHARED_KIB[arch] * 1024, _CACHE_MIB[arch] * 2**20)


def require_fit(launch: Launch, limits: Limits) -> None:
    """Names the limit that `launch` exceeds, where the driver would say only "invalid argument"."""
    for what, asked, most in (
        ("bytes of shared memory", launch.shared_bytes, limits.shared_bytes),
        ("threads in a block", launch.threads, _MAX_THREADS),
        ("blocks along x", launch.blocks[0], _MAX_BLOCKS[0]),
        ("blocks along y", launch.blocks[1], _MAX_BLOCKS[1]),
    ):
        if not 0 <= asked <= most:
            raise KernelError(
                f"kernel {launch.file} asks for {asked} {what}, but compute capability "
                f"{limits.arch / 10} allows {most}"
            )
