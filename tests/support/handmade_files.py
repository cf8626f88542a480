"""Files that the libraries at hand cannot write."""

import itertools
import struct
import zlib


def png(size, depth, colour_type, rows, **chunks):
    def chunk(name, body):
        return struct.pack(f">I4s{len(body)}sI", len(body), name, body, zlib.crc32(name + body))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0))
        + b"".join(chunk(name.encode(), body) for name, body in chunks.items())
        + chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
        + chunk(b"IEND", b"")
    )


def profile_of_grey_inks():
    """A CMYK profile in which paper is white, cyan has half its lightness, and black has none."""
    corners = itertools.product((0, 1), repeat=4)
    lab = b"".join(bytes([0 if k else 128 if c else 255, 128, 128]) for c, _, _, k in corners)
    identity, ramp = struct.pack(">9i", *[65536, 0, 0, 0] * 2, 65536), bytes(range(256))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + 4 * ramp + lab + 3 * ramp
    header = bytearray(128)
    struct.pack_into(">I4xI12s", header, 0, 144 + len(table), 0x02100000, b"prtrCMYKLab ")
    struct.pack_into(">4s28x3i", header, 36, b"acsp", 63190, 65536, 54061)
    return bytes(header) + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


def subsampled_exr(channels, chromaticities=None):
    """`channels` are float32 planes by name. Those smaller than Y have every second pixel."""
    height, width = channels["Y"].shape
    steps = {name: height // len(channels[name]) for name in sorted(channels)}
    listed = b"".join(
        f"{name}\0".encode() + struct.pack("<4i", 2, 0, n, n) for name, n in steps.items()
    )
    window = "box2i", struct.pack("<4i", 0, 0, width - 1, height - 1)
    attributes = {"channels": ("chlist", listed + b"\0"), "compression": ("compression", b"\0")}
    attributes |= {"dataWindow": window, "displayWindow": window}
    if chromaticities:
        attributes["chromaticities"] = "chromaticities", struct.pack("<8f", *chromaticities)
    header = b"v/1\x01\2\0\0\0"
    for name, (kind, body) in attributes.items():
        header += f"{name}\0{kind}\0".encode() + struct.pack("<i", len(body)) + body
    lines = []
    for y in range(height):
        line = b"".join(channels[name][y // n].tobytes() for name, n in steps.items() if y % n == 0)
        lines.append(struct.pack("<2i", y, len(line)) + line)
    starts = itertools.accumulate(map(len, lines[:-1]), initial=len(header) + 1 + 8 * height)
    return header + b"\0" + struct.pack(f"<{height}Q", *starts) + b"".join(lines)
