"""Reads the host's version, and reads and adds config entries of its session options."""

from custom_ops.dsl.memory import Pointer, WordPointer, allocate_stack, c_string, copy_to_stack, get_address
from custom_ops.platform.libc import atoll, snprintf, strstr
from custom_ops.runtime.c_api import API_VERSION
from custom_ops.runtime.tables import Api

VERSION_ERROR = f"ortnorm needs ONNX Runtime 1.{API_VERSION} or newer"
KEY_BYTES = 64
_NEWER_THAN_ANY_VERSION = 1000


def read_api_version(api_base: WordPointer) -> int:
    """Return the runtime's minor version. Probing with GetApi would print an error for each version that it lacks."""
    version = Api.GetVersionString(api_base, ())
    return atoll(strstr(version, c_string(".")) + 1) if atoll(version) == 1 else _NEWER_THAN_ANY_VERSION


def has_config_entry(api: WordPointer, options: int, key: int) -> bool:
    has_entry = copy_to_stack(0)
    Api.HasSessionConfigEntry(api, (options, key, has_entry))
    return has_entry[0] != 0


def read_config_entry(api: WordPointer, options: int, key: int, value: Pointer[int], capacity: int) -> None:
    """`value` receives an empty string if the entry is missing or longer than `capacity` bytes."""
    value[0] = 0
    Api.ReleaseStatus(api, (Api.GetSessionConfigEntry(api, (options, key, value, copy_to_stack(capacity))),))


def has_numbered_entry(api: WordPointer, options: int, key_format: int, number: int) -> bool:
    key = get_address(allocate_stack(KEY_BYTES, 0))
    snprintf(key, KEY_BYTES, key_format, (number,))
    return has_config_entry(api, options, key)


def add_numbered_entry(api: WordPointer, options: int, key_format: int, number: int, value: int) -> None:
    key = allocate_stack(KEY_BYTES, 0)
    text = allocate_stack(KEY_BYTES, 0)
    snprintf(key, KEY_BYTES, key_format, (number,))
    snprintf(text, KEY_BYTES, c_string("%lld"), (value,))
    Api.ReleaseStatus(api, (Api.AddSessionConfigEntry(api, (options, key, text)),))
