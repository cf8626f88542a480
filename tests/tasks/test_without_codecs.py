"""Without the extra `codecs`, a file is read with all its bits or refused with the command."""

import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from commands import workspace  # noqa: F401
from fusefield.tasks.readers import read_data

READ_ALL = """
import sys
sys.modules["imagecodecs"] = None
from pathlib import Path
import numpy as np
from fusefield.tasks.errors import TaskError
from fusefield.tasks.readers import read_data

for name in sys.argv[1:]:
    try:
        np.save(f"{name}.npy", read_data(Path(name)).values)
    except TaskError as error:
        Path(f"{name}.txt").write_text(str(error))
"""
DEEP = np.random.default_rng(0).integers(0, 2**16, (16, 16, 3), np.uint16)
BYTES, FLOATS = DEEP.astype(np.uint8), DEEP.astype(np.float32)


def write_files():
    """Returns the names of those that need no extra, and of those that do."""
    for name in ("bytes.png", "bytes.jpg", "bytes.webp"):
        Image.fromarray(BYTES).save(name)
    Path("grey16.png").write_bytes(imagecodecs.png_encode(DEEP[..., 0].copy()))
    tifffile.imwrite("floats.tif", FLOATS, photometric="rgb")
    tifffile.imwrite("deflate.tif", DEEP, compression="zlib", predictor=True)
    tifffile.imwrite("bytes_lzw.tif", BYTES, compression="lzw")
    plain = set(Path().iterdir())
    Path("deep.png").write_bytes(imagecodecs.png_encode(DEEP))
    Path("deep.jp2").write_bytes(imagecodecs.jpeg2k_encode(DEEP))
    Path("light.hdr").write_bytes(imagecodecs.rgbe_encode(FLOATS))
    tifffile.imwrite("lab.tif", BYTES, photometric="cielab")
    tifffile.imwrite("predicted.tif", FLOATS, photometric="rgb", compression="zlib", predictor=True)
    for compression in ("lzw", "zstd", "lerc", "jpeg2000"):
        tifffile.imwrite(f"{compression}.tif", DEEP, compression=compression)
    return plain - {Path("small.json")}, set(Path().iterdir()) - plain


def test_no_bit_is_lost():
    plain, others = write_files()
    subprocess.run([sys.executable, "-c", READ_ALL, *plain, *others], check=True)
    for path in plain | others:
        if path in plain or Path(f"{path}.npy").exists():
            found, wanted = np.load(f"{path}.npy"), read_data(path).values
            assert found.dtype == wanted.dtype and np.array_equal(found, wanted), path
        else:
            (line,) = Path(f"{path}.txt").read_text().splitlines()
            command = 'pip install "fusefield[codecs]"' + ' "numpy<2"' * (np.__version__ < "2")
            assert line.startswith(f"cannot read {path}: ") and line.endswith(command), line
    assert Path("deep.png.txt").exists()
