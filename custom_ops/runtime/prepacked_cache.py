"""Deduplicates prepacked data, so that nodes which share a weight keep one packed copy of it."""

from custom_ops.dsl.memory import CACHE_LINE_BYTES, WORD_BYTES, WordPointer, get_address, get_static_storage
from custom_ops.platform.libc import free, memcmp
from custom_ops.runtime.context import PrepackedHeader
from custom_ops.runtime.locking import acquire_global_lock, release_global_lock

_BUCKET_COUNT = 1021
_MAX_HASHED_WORDS = 256
_HASH_MULTIPLIER = 1_000_003


def _get_header(data: int) -> PrepackedHeader:
    return PrepackedHeader(data - CACHE_LINE_BYTES)


def _get_bucket(data: int) -> PrepackedHeader:
    """Return the list head for this content. Only its `next` field exists."""
    words = WordPointer(data)
    word_count = _get_header(data).byte_count // WORD_BYTES
    digest = word_count
    step = word_count // _MAX_HASHED_WORDS | 1
    for index in range(word_count // step):
        digest = (digest * _HASH_MULTIPLIER) ^ words[index * step]
    return PrepackedHeader(get_static_storage("ortnorm_prepacked_buckets", _BUCKET_COUNT)[digest % _BUCKET_COUNT :])


def _find_equal_data(bucket: PrepackedHeader, data: int) -> int:
    byte_count = _get_header(data).byte_count
    header = PrepackedHeader(bucket.next)
    while get_address(header):
        candidate = get_address(header) + CACHE_LINE_BYTES
        if header.byte_count == byte_count and memcmp(candidate, data, byte_count) == 0:
            return candidate
        header = PrepackedHeader(header.next)
    return 0


def deduplicate_prepacked(data: int) -> int:
    """Return the address to use from now on. If the cache has equal content already, `data` is freed."""
    header = _get_header(data)
    acquire_global_lock()
    bucket = _get_bucket(data)
    existing_data = _find_equal_data(bucket, data)
    if existing_data:
        free(header.allocation)
        data = existing_data
    else:
        header.next = bucket.next
        bucket.next = get_address(header)
    _get_header(data).reference_count += 1
    release_global_lock()
    return data


def release_prepacked(data: int) -> None:
    header = _get_header(data)
    acquire_global_lock()
    header.reference_count -= 1
    if not header.reference_count:
        previous = _get_bucket(data)
        while previous.next != get_address(header):
            previous = PrepackedHeader(previous.next)
        previous.next = header.next
        free(header.allocation)
    release_global_lock()
