"""A read-only file handle that remains usable after its file has been deleted."""

import os
import sys
import threading
import weakref
from pathlib import Path

if sys.platform == "win32":
    import ctypes
    import msvcrt
    from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID

    _GENERIC_READ = 0x80000000
    _FILE_SHARE_READ_WRITE_DELETE = 0b111
    _OPEN_EXISTING = 3
    _INVALID_HANDLE_VALUE = HANDLE(-1).value

    _create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
    _create_file.argtypes = (LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
    _create_file.restype = HANDLE
    _seek_lock = threading.Lock()

    def _open_descriptor(path: Path) -> int:
        """Open `path` with FILE_SHARE_DELETE. Python's own `open` would prevent the file's deletion."""
        handle = _create_file(str(path), _GENERIC_READ, _FILE_SHARE_READ_WRITE_DELETE, None, _OPEN_EXISTING, 0, None)
        if handle == _INVALID_HANDLE_VALUE:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_RDONLY)

    def _read_at_offset(descriptor: int, length: int, offset: int) -> bytes:
        with _seek_lock:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.read(descriptor, length)

else:

    def _open_descriptor(path: Path) -> int:
        return os.open(path, os.O_RDONLY)

    _read_at_offset = os.pread


class FileHandle:
    """Keeps a file open until this object is garbage-collected."""

    def __init__(self, path: Path) -> None:
        self._descriptor = _open_descriptor(path)
        weakref.finalize(self, os.close, self._descriptor)

    def read_range(self, offset: int, length: int) -> bytes:
        return _read_at_offset(self._descriptor, length, offset)
