"""Creates a host's session with the ops registered, and from the model that the helper process provides."""

from typing import NamedTuple

from custom_ops.dsl.ffi import declare_external
from custom_ops.dsl.memory import WordPointer, allocate_stack, c_string, copy_to_stack, get_address, get_static_storage
from custom_ops.platform.libc import free, snprintf, strlen
from custom_ops.platform.system import LOCK_WORDS, acquire_lock, release_lock
from custom_ops.preload.dynamic_linker import find_segment
from custom_ops.preload.helper_process import (
    HelperProcess,
    Message,
    receive_message,
    send_message,
    start_helper,
    wait_for_exit,
)
from custom_ops.preload.option_notes import read_flags
from custom_ops.runtime.host_queries import read_config_entry
from custom_ops.runtime.registration import is_registered_at_address
from custom_ops.runtime.tables import Api
from ortnorm.preload_protocol import (
    DATA_DIRECTORY_ENTRY,
    HELPER_MODULE,
    PRELOAD_LIBRARY_NAME,
    PYTHON_VARIABLE,
    Candidate,
)
from ortnorm.runtime import LIBRARY_NAMES

_secure_getenv = declare_external("secure_getenv", "word(word)")
_dprintf = declare_external("dprintf", "int(int, word, ...)")

_STDERR = 2
_PATH_BYTES = 4200
_PATH_WORDS = _PATH_BYTES // 8
_OPS_PATH_FORMAT = f"%.*s{LIBRARY_NAMES['linux']}"
_PRELOAD_NAME_BYTES = len(PRELOAD_LIBRARY_NAME)


class ModelSource(NamedTuple):
    path: int
    """It is 0 for a model that is given as bytes."""
    data: int
    byte_count: int


class SessionRequest(NamedTuple):
    """The host's arguments, and its runtime's own API."""

    api: WordPointer
    version: int
    environment: int
    options: int
    weights_container: int
    result: int


def warn_unoptimized(cause: int) -> None:
    _dprintf(_STDERR, c_string("ortnorm: cannot optimize the model, so it runs as it is: %s\n"), (cause,))


def _load_model(request: SessionRequest, source: ModelSource) -> int:
    """Return an OrtStatus, or 0."""
    api, _, environment, options, container, result = request
    path, data, byte_count = source
    if path and container:
        return Api.CreateSessionWithPrepackedWeightsContainer(api, (environment, path, options, container, result))
    if path:
        return Api.CreateSession(api, (environment, path, options, result))
    if container:
        arguments = environment, data, byte_count, options, container, result
        return Api.CreateSessionFromArrayWithPrepackedWeightsContainer(api, arguments)
    return Api.CreateSessionFromArray(api, (environment, data, byte_count, options, result))


def _start_helper(request: SessionRequest, source: ModelSource, python: int) -> HelperProcess:
    flags = get_address(allocate_stack(_PATH_WORDS, 0))
    snprintf(flags, _PATH_BYTES, c_string("%lld"), (read_flags(request.api, request.options),))
    data_directory = allocate_stack(_PATH_WORDS, 0)
    read_config_entry(request.api, request.options, c_string(DATA_DIRECTORY_ENTRY), data_directory, _PATH_BYTES)
    command = python, c_string("-P"), c_string("-m"), c_string(HELPER_MODULE)
    arguments = request.version, flags, source.path or c_string(""), get_address(data_directory), 0
    return start_helper(WordPointer(get_address(copy_to_stack(command + arguments))))


def _to_source(message: Message, original: ModelSource) -> ModelSource:
    if message.kind == Candidate.PATH.value:
        return ModelSource(message.data, 0, 0)
    return ModelSource(0, message.data, message.byte_count) if message.kind == Candidate.BYTES.value else original


def _load_candidates(request: SessionRequest, original: ModelSource, helper: HelperProcess) -> int:
    send_message(helper, original.data, original.byte_count)
    while True:
        message = receive_message(helper)
        if not message.data:
            warn_unoptimized(c_string("the Python process of `ortnorm run` has failed"))
            return _load_model(request, original)
        status = _load_model(request, _to_source(message, original))
        free(message.data)
        error = Api.GetErrorMessage(request.api, (status,)) if status else c_string("")
        send_message(helper, error, strlen(error))
        if not status or message.kind == Candidate.ORIGINAL.value:
            return status
        Api.ReleaseStatus(request.api, (status,))


def _load_optimized_model(request: SessionRequest, original: ModelSource) -> int:
    python = _secure_getenv(c_string(PYTHON_VARIABLE))
    if not python:
        return _load_model(request, original)
    helper = _start_helper(request, original, python)
    status = _load_candidates(request, original, helper)
    wait_for_exit(helper)
    return status


def _register_ops(api: WordPointer, options: int) -> int:
    """Register the library of ops that lies beside this one. Several threads may share `options`."""
    own_path = find_segment(c_string(PRELOAD_LIBRARY_NAME)).object_path
    path = allocate_stack(_PATH_WORDS, 0)
    snprintf(path, _PATH_BYTES, c_string(_OPS_PATH_FORMAT), (strlen(own_path) - _PRELOAD_NAME_BYTES, own_path))
    lock = get_static_storage("ortnorm_registration_lock", LOCK_WORDS)
    acquire_lock(lock)
    status = 0 if is_registered_at_address(api, options) else Api.RegisterCustomOpsLibrary_V2(api, (options, path))
    release_lock(lock)
    return status


def create_session(request: SessionRequest, original: ModelSource) -> int:
    """Return an OrtStatus, or 0. The options are not cloned, because older runtimes would drop the host's own ops."""
    api = request.api
    default_options = copy_to_stack(0)
    status = 0 if request.options else Api.CreateSessionOptions(api, (default_options,))
    options = request.options or default_options[0]
    status = status or _register_ops(api, options)
    if status:
        warn_unoptimized(Api.GetErrorMessage(api, (status,)))
        Api.ReleaseStatus(api, (status,))
        status = _load_model(request, original)
    else:
        status = _load_optimized_model(request._replace(options=options), original)
    Api.ReleaseSessionOptions(api, (default_options[0],))
    return status
