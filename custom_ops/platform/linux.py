"""The Linux implementation of `system.py`."""

from custom_ops.dsl.ffi import declare_external
from custom_ops.dsl.memory import WORD_BYTES, WordPointer, allocate_stack, c_string, copy_to_stack
from ortnorm.planning.arithmetic import ceil_div

get_thread_id = declare_external("pthread_self", "word()")
acquire_lock = declare_external("pthread_mutex_lock", "int(word)")
release_lock = declare_external("pthread_mutex_unlock", "int(word)")

_sched_getaffinity = declare_external("sched_getaffinity", "int(int, word, word)")
_sched_cpucount = declare_external("__sched_cpucount", "int(word, word)")  # The macro CPU_COUNT calls it.
_fopen = declare_external("fopen", "word(word, word)")
_fscanf = declare_external("fscanf", "int(word, word, ...)")
_fclose = declare_external("fclose", "int(word)")
_register_atfork = declare_external("__register_atfork", "int(word, word, word, word)")
_open = declare_external("open", "int(word, int, ...)")
_pread = declare_external("pread", "word(int, word, word, word)")
_close = declare_external("close", "int(int)")
_madvise = declare_external("madvise", "int(word, word, int)")
_getpagesize = declare_external("getpagesize", "int()")

_O_CLOEXEC = 0o2000000
_MADV_DONTNEED = 4
_IS_FILE_PAGE = 1 << 61
"""A bit of a pagemap entry. A private copy of a file's page does not have it."""
_PAGEMAP_BATCH = 512
_MASK_WORDS = 128
"""One bit for each processor that Linux can have."""
_MASK_BYTES = _MASK_WORDS * WORD_BYTES


def _read_two_integers(path: int) -> tuple[int, int]:
    """Return 0 for an integer that the file lacks, and for both if it cannot be opened."""
    first = copy_to_stack(0)
    second = copy_to_stack(0)
    file = _fopen(path, c_string("re"))
    if file:
        _fscanf(file, c_string("%lld %lld"), (first, second))
        _fclose(file)
    return first[0], second[0]


def count_available_cores() -> int:
    mask = allocate_stack(_MASK_WORDS, 0)
    core_count = 1 if _sched_getaffinity(0, _MASK_BYTES, mask) else _sched_cpucount(_MASK_BYTES, mask)
    quota, period = _read_two_integers(c_string("/sys/fs/cgroup/cpu.max"))
    if not period:  # Try cgroup v1.
        quota = _read_two_integers(c_string("/sys/fs/cgroup/cpu/cpu.cfs_quota_us"))[0]
        period = _read_two_integers(c_string("/sys/fs/cgroup/cpu/cpu.cfs_period_us"))[0]
    return min(core_count, ceil_div(quota, period)) if min(quota, period) > 0 else core_count


def pin_library(address: WordPointer) -> None:
    """The linker option `-z nodelete` has done this."""


def register_fork_handlers(prepare: int, parent: int, child: int) -> None:
    """glibc's shared library has only the function that `pthread_atfork` wraps."""
    _register_atfork(prepare, parent, child, 0)


def release_file_pages(address: int, byte_count: int) -> None:
    """MADV_DONTNEED would clear any other page, so the pagemap is read first."""
    page_bytes = _getpagesize()
    page = ceil_div(address, page_bytes)
    end_page = (address + byte_count) // page_bytes
    pagemap = _open(c_string("/proc/self/pagemap"), _O_CLOEXEC, (0,)) if page < end_page else -1
    if pagemap < 0:
        return
    entries = allocate_stack(_PAGEMAP_BATCH, 0)
    while page < end_page:
        count = _pread(pagemap, entries, min(end_page - page, _PAGEMAP_BATCH) * WORD_BYTES, page * WORD_BYTES)
        file_page_count = 0
        while file_page_count < count // WORD_BYTES and entries[file_page_count] & _IS_FILE_PAGE:
            file_page_count += 1
        if not file_page_count:
            break
        _madvise(page * page_bytes, file_page_count * page_bytes, _MADV_DONTNEED)
        page += file_page_count
    _close(pagemap)
