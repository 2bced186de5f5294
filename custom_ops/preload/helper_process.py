"""Starts the helper process, and exchanges the messages of `ortnorm/preload_protocol.py` with it."""

from typing import NamedTuple

from custom_ops.dsl.ffi import declare_external
from custom_ops.dsl.memory import WORD_BYTES, Pointer, WordPointer, allocate_stack, c_string, copy_to_stack, get_address
from custom_ops.platform.libc import calloc, free
from custom_ops.preload.dynamic_linker import find_global_symbol

_socketpair = declare_external("socketpair", "int(int, int, int, word)")
_send = declare_external("send", "word(int, word, word, int)")
_recv = declare_external("recv", "word(int, word, word, int)")
_shutdown = declare_external("shutdown", "int(int, int)")
_close = declare_external("close", "int(int)")
_posix_spawn = declare_external("posix_spawn", "int(word, word, word, word, word, word)")
_init_file_actions = declare_external("posix_spawn_file_actions_init", "int(word)")
_add_dup2_action = declare_external("posix_spawn_file_actions_adddup2", "int(word, int, int)")
_destroy_file_actions = declare_external("posix_spawn_file_actions_destroy", "int(word)")
_waitpid = declare_external("waitpid", "int(int, word, int)")
_get_errno_address = declare_external("__errno_location", "word()")

_AF_UNIX = 1
_SOCK_STREAM = 1
_SOCK_CLOEXEC = 0o2000000
_MSG_NOSIGNAL = 0x4000
_SHUT_RDWR = 2
_EINTR = 4
_STDIN, _STDOUT, _STDERR = range(3)
_INT_BITS = 32
_INT_MASK = 0xFFFFFFFF
_FILE_ACTIONS_WORDS = 16
_HEADER_BYTES = 2 * WORD_BYTES
_CLOSED = -1


class HelperProcess(NamedTuple):
    pid: int
    """It is 0 if the process did not start. Every transfer then fails."""
    socket: int


class Message(NamedTuple):
    kind: int
    data: int
    byte_count: int


def _was_interrupted() -> bool:
    return WordPointer(_get_errno_address())[0] & _INT_MASK == _EINTR


def start_helper(arguments: Pointer[int]) -> HelperProcess:
    """`arguments` is a null-terminated argv. The helper's stdout is stderr, so that the host's own stays clean."""
    sockets = copy_to_stack(0)
    if _socketpair(_AF_UNIX, _SOCK_STREAM | _SOCK_CLOEXEC, 0, sockets):
        return HelperProcess(0, _CLOSED)
    helper_socket = sockets[0] >> _INT_BITS
    actions = allocate_stack(_FILE_ACTIONS_WORDS, 0)
    _init_file_actions(actions)
    _add_dup2_action(actions, helper_socket, _STDIN)
    _add_dup2_action(actions, _STDERR, _STDOUT)
    pid = copy_to_stack(0)
    environment = WordPointer(find_global_symbol(c_string("environ")))[0]
    error = _posix_spawn(pid, arguments[0], actions, 0, arguments, environment)
    _destroy_file_actions(actions)
    _close(helper_socket)
    return HelperProcess(0 if error else pid[0], sockets[0] & _INT_MASK)


def wait_for_exit(helper: HelperProcess) -> None:
    _shutdown(helper.socket, _SHUT_RDWR)  # Closing would not end the stream while a forked child has the socket too.
    _close(helper.socket)
    while helper.pid and _waitpid(helper.pid, 0, 0) < 0 and _was_interrupted():
        pass


def _transfer_bytes(helper: HelperProcess, is_sending: bool, address: int, byte_count: int) -> bool:
    end = address + byte_count
    while address < end:
        if is_sending:
            count = _send(helper.socket, address, end - address, _MSG_NOSIGNAL)
        else:
            count = _recv(helper.socket, address, end - address, 0)
        if count == 0 or (count < 0 and not _was_interrupted()):
            return False
        address += max(count, 0)
    return True


def send_message(helper: HelperProcess, data: int, byte_count: int) -> None:
    """A failure shows in the next `receive_message`."""
    header = copy_to_stack((0, byte_count))
    if _transfer_bytes(helper, True, get_address(header), _HEADER_BYTES):
        _transfer_bytes(helper, True, data, byte_count)


def receive_message(helper: HelperProcess) -> Message:
    """The result's `data` is null-terminated and must be freed. It is 0 if the helper has ended."""
    header = copy_to_stack((0, 0))
    if _transfer_bytes(helper, False, get_address(header), _HEADER_BYTES):
        kind, byte_count = header[0]
        data = calloc(1, byte_count + 1)
        if data and _transfer_bytes(helper, False, data, byte_count):
            return Message(kind, data, byte_count)
        free(data)
    return Message(0, 0, 0)
