"""Queries the dynamic linker about the loaded objects. Strings are addresses."""

from typing import NamedTuple

from custom_ops.dsl.ffi import create_callback, declare_external, to_c_int
from custom_ops.dsl.memory import Pointer, WordPointer, c_string, copy_to_stack, get_address
from custom_ops.dsl.structs import Struct
from custom_ops.platform.libc import strstr
from ortnorm.preload_protocol import PRELOAD_LIBRARY_NAME

_dlopen = declare_external("dlopen", "word(word, int)")
_dlclose = declare_external("dlclose", "int(word)")
_dlsym = declare_external("dlsym", "word(word, word)")
_dlinfo = declare_external("dlinfo", "int(word, int, word)")
_dl_iterate_phdr = declare_external("dl_iterate_phdr", "int(word, word)")

_RTLD_DEFAULT = 0
_RTLD_LAZY = 1
_RTLD_NOLOAD = 4
_RTLD_DI_LINKMAP = 2
_PT_LOAD = 1


class _LinkMap(Struct):
    load_bias: int
    path: int
    dynamic_section: int
    next: int


class _ObjectInfo(Struct):
    """`struct dl_phdr_info`."""

    load_bias: int
    path: int
    headers: WordPointer
    header_count: int
    """It has 16 bits."""


class _ProgramHeader(Struct):
    kind: int
    """It has 32 bits."""
    file_offset: int
    address: int
    physical_address: int
    file_bytes: int
    memory_bytes: int
    alignment: int


_HEADER_WORDS = _ProgramHeader.WORD_COUNT


class Segment(NamedTuple):
    object_path: int
    """It is empty for the executable, and has the same address for all segments of an object."""
    end: int


class _SegmentQuery(NamedTuple):
    address: int
    result: Pointer[Segment]


def _search_object(info: _ObjectInfo, info_bytes: int, query: Pointer[_SegmentQuery]) -> int:
    address, result = query[0]
    for index in range(info.header_count & 0xFFFF):
        header = _ProgramHeader(info.headers[index * _HEADER_WORDS :])
        start = info.load_bias + header.address
        if header.kind & 0xFFFFFFFF == _PT_LOAD and start <= address < start + header.memory_bytes:
            result[0] = Segment(info.path, start + header.memory_bytes)
    return to_c_int(int(result[0].end != 0))


def find_segment(address: int) -> Segment:
    """Return the segment that contains `address`. Its `end` is 0 if there is none."""
    result = copy_to_stack(Segment(c_string(""), 0))
    query = copy_to_stack(_SegmentQuery(address, result))
    _dl_iterate_phdr(create_callback(_search_object, (_ObjectInfo(0), 0, query)), query)
    return result[0]


def _get_first_object() -> _LinkMap:
    link_map = copy_to_stack(0)
    _dlinfo(_dlopen(0, _RTLD_LAZY), _RTLD_DI_LINKMAP, link_map)
    return _LinkMap(link_map[0])


def _find_in_dependencies(object_path: int, name: int) -> int:
    """Search an object and the libraries that it needs, but skip every copy of this library."""
    handle = _dlopen(object_path, _RTLD_LAZY | _RTLD_NOLOAD)
    if not handle:
        return 0
    address = _dlsym(handle, name)
    _dlclose(handle)
    return 0 if strstr(find_segment(address).object_path, c_string(PRELOAD_LIBRARY_NAME)) else address


def find_interposed_function(caller: int, name: int) -> int:
    """Return the function that the code at `caller` would call without this library, or 0.

    RTLD_NEXT would miss the dependencies of a plugin, such as a Node.js addon, which are not in the global scope.
    """
    address = _find_in_dependencies(find_segment(caller).object_path, name)
    link_map = _get_first_object()
    while not address and get_address(link_map):
        address = _find_in_dependencies(link_map.path, name)
        link_map = _LinkMap(link_map.next)
    return address


def find_global_symbol(name: int) -> int:
    return _dlsym(_RTLD_DEFAULT, name)


def pin_object(address: int) -> None:
    """Keep the object that contains `address` loaded until the process ends."""
    _dlopen(find_segment(address).object_path, _RTLD_LAZY | _RTLD_NOLOAD)


def is_any_object_loaded(substring: int, excluded_substring: int) -> bool:
    """Return whether the path of a loaded object contains `substring`, and not `excluded_substring`."""
    link_map = _get_first_object()
    while get_address(link_map):
        if strstr(link_map.path, substring) and not strstr(link_map.path, excluded_substring):
            return True
        link_map = _LinkMap(link_map.next)
    return False
