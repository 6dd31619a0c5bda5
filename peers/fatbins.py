"""Cuts the GPU code in a peer's library down to what Hopper runs."""

import re
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

FATBIN_MAGIC = 0xBA55ED50
FATBIN_HEADER_BYTES = 16
KIND_MACHINE_CODE = 2


def fatbin_entries(body: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yields (kind, architecture, bytes) for each image of one fat binary."""
    at = 0
    while at < len(body):
        kind, _, header, payload = struct.unpack_from("<HHIQ", body, at)
        yield kind, struct.unpack_from("<I", body, at + 28)[0], body[at : at + header + payload]
        at += header + payload


def kernel_names(entry: bytes) -> set[bytes]:
    image = entry[struct.unpack_from("<I", entry, 4)[0] :]
    # The padding after the frame makes zstd report an error once it has written everything.
    plain = subprocess.run(["zstd", "-dc"], input=image, capture_output=True, check=False).stdout
    return set(re.findall(rb"\.text\.(\w+)", plain or image))


def keep_sm90(library: Path, is_wanted: Callable[[bytes], bool] | None = None) -> None:
    """Blanks all GPU code but sm_90 machine code, in place, so that the file compresses well.

    With `is_wanted`, an image stays only if one of its kernels' names is. A kernel that was dropped
    fails at its launch, so it cannot skew a time unnoticed.
    """
    sections = subprocess.check_output(["readelf", "-SW", library], text=True)
    found = re.search(r"\.nv_fatbin\s+PROGBITS\s+\w+ (\w+) (\w+)", sections)
    if found is None:
        sys.exit(f"{library} holds no GPU code")
    at, end = int(found[1], 16), int(found[1], 16) + int(found[2], 16)
    data = bytearray(library.read_bytes())
    fatbins = []
    while at < end:
        magic, _, _, size = struct.unpack_from("<IHHQ", data, at)
        if magic != FATBIN_MAGIC:
            at += 8
            continue
        at += FATBIN_HEADER_BYTES
        fatbins.append((at, size, list(fatbin_entries(bytes(data[at : at + size])))))
        at += size
    # A fat binary with nothing for Hopper must stay well formed: it gets one tiny foreign image.
    foreign = (e for *_, entries in fatbins for _, arch, e in entries if arch != 90)
    filler = min(foreign, key=len, default=b"")
    for at, size, entries in fatbins:
        own = (e for kind, arch, e in entries if (kind, arch) == (KIND_MACHINE_CODE, 90))
        kept = b"".join(e for e in own if not is_wanted or any(map(is_wanted, kernel_names(e))))
        kept = kept or (filler if len(filler) <= size else b"")
        struct.pack_into("<Q", data, at - 8, len(kept))
        data[at : at + size] = kept.ljust(size, b"\0")
    library.write_bytes(data)
