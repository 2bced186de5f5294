"""The C library functions that every platform has. Strings are addresses, and the format of a word is `%lld`."""

from collections.abc import Callable

from custom_ops.dsl.ffi import declare_external
from custom_ops.dsl.memory import Pointer

calloc: Callable[[int, int], int] = declare_external("calloc", "word(word, word)")
malloc: Callable[[int], int] = declare_external("malloc", "word(word)")
free: Callable[[int], object] = declare_external("free", "void(word)")
memcpy: Callable[[int, int, int], object] = declare_external("memcpy", "word(word, word, word)")
memcmp: Callable[[int, int, int], int] = declare_external("memcmp", "int(word, word, word)")
strcmp: Callable[[int, int], int] = declare_external("strcmp", "int(word, word)")
strlen: Callable[[int], int] = declare_external("strlen", "word(word)")
strstr: Callable[[int, int], int] = declare_external("strstr", "word(word, word)")
atoll: Callable[[int], int] = declare_external("atoll", "word(word)")
getenv: Callable[[int], int] = declare_external("getenv", "word(word)")
snprintf: Callable[[int | Pointer[int], int, int, tuple[int, ...]], int] = declare_external(
    "snprintf", "int(word, word, word, ...)"
)
