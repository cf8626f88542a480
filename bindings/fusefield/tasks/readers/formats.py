"""Telling which reader a file needs, and what to say of a file that none takes."""

import unicodedata
from pathlib import Path

import filetype

NIFTI_SUFFIXES = (".nii", ".nii.gz", ".hdr", ".img", ".mgh", ".mgz")
ITK_SUFFIXES = (".mha", ".mhd", ".nrrd", ".nhdr")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".xyz", ".txt", ".dat", ".pts")
MESH_SUFFIXES = (".ply", ".obj", ".stl", ".glb")
VIDEO_SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".mpg",
    ".mpeg",
    ".ts",
    ".mts",
    ".m2ts",
    ".ogv",
)
START_BYTES = 8192

_BY_SIGNATURE = {
    "npy": (b"\x93NUMPY",),
    "npz": (b"PK\x03\x04",),
    "tiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "exr": (b"v/1\x01",),
    "rgbe": (b"#?",),
    "ply": (b"ply\n", b"ply\r"),
    "glb": (b"glTF",),
}
_BY_SUFFIX = {
    "nifti": NIFTI_SUFFIXES,
    "itk": ITK_SUFFIXES,
    "dicom": (".dcm", ".ima"),
    "table": TABLE_SUFFIXES,
    "video": VIDEO_SUFFIXES,
    "raw": (".raw", ".bin"),
}
_KNOWN = (
    "it reads pictures, videos, NIfTI, DICOM, MetaImage, NRRD, raw volumes, .npy, .npz, tables"
    " as .csv, .tsv or .xyz, and meshes as OBJ, PLY, STL or GLB"
)
_SPREADSHEETS, _ARCHIVES = ("xls", "xlsx", "ods"), ("zip", "gz", "bz2", "xz", "zst", "7z", "tar")


def suffix_of(path: Path) -> str:
    return ".nii.gz" if path.name.lower().endswith(".nii.gz") else path.suffix.lower()


def folded_name(name: str) -> str:
    """macOS and Windows take other cases and encodings of accents for the same name."""
    return unicodedata.normalize("NFC", name).casefold()


def is_dicom(start: bytes) -> bool:
    return start[128:132] == b"DICM"


def format_of(start: bytes, path: Path, kind: str | None) -> str:
    """The name counts only where the first bytes say nothing."""
    suffix = suffix_of(path)
    # DICOM's first 128 bytes are free, and may make it a TIFF file too.
    if is_dicom(start) and suffix not in (".tif", ".tiff"):
        return "dicom"
    for name, signatures in _BY_SIGNATURE.items():
        if start.startswith(signatures):
            return name
    if suffix in MESH_SUFFIXES:  # the first 80 bytes of an STL file are free too
        return suffix[1:]
    # Some signatures are as short as the BM of a column named BMI, but no text has a zero byte.
    if b"\0" in start and filetype.is_image(start):
        return "picture"
    if b"\0" in start and filetype.is_video(start):
        return "video"
    named = (name for name, suffixes in _BY_SUFFIX.items() if suffix in suffixes)
    return next(named, "table" if kind == "samples" else "picture")


def unsupported(start: bytes, name: str | None = None) -> ValueError:
    """`name` is that of the format, if it is known already."""
    found = filetype.guess(start)
    if not name and found and found.extension in _SPREADSHEETS:
        return ValueError(f"it is a spreadsheet (.{found.extension}); save the sheet as CSV")
    if not name and found and found.extension in _ARCHIVES:
        return ValueError(f"it is an archive (.{found.extension}); unpack it")
    if name := name or (found and found.extension.upper()):
        return ValueError(f"it is in the format {name}, which Fusefield does not read; {_KNOWN}")
    return ValueError(f"its format is not one that Fusefield knows; {_KNOWN}")
