"""Adds the op domain to session options once. ONNX Runtime makes no session from options that have it twice."""

from custom_ops.dsl.memory import WordPointer, c_string, copy_to_stack
from custom_ops.platform.libc import strstr
from custom_ops.runtime.host_queries import add_numbered_entry, has_config_entry, has_numbered_entry
from custom_ops.runtime.tables import Api, Constant

_REGISTERED_ENTRY = "ortnorm.registered"
_ADDRESS_KEY_FORMAT = "ortnorm.registered_at.%lld"
_CLONED_DOMAINS_VERSION = 24
"""From this version of ONNX Runtime on, CloneSessionOptions is known to copy the domains."""
_MODEL_WITHOUT_GRAPH = "\x08\x07"
_MODEL_BYTES = len(_MODEL_WITHOUT_GRAPH)


def _is_refused_as_duplicate(api: WordPointer, environment: int, options: int) -> bool:
    """The domains are checked before the model is, so no session results, and no provider is initialized."""
    model = c_string(_MODEL_WITHOUT_GRAPH)
    status = Api.CreateSessionFromArray(api, (environment, model, _MODEL_BYTES, options, copy_to_stack(0)))
    is_duplicate = status != 0 and strstr(Api.GetErrorMessage(api, (status,)), c_string("Domain already set")) != 0
    Api.ReleaseStatus(api, (status,))
    return is_duplicate


def _has_domain(api: WordPointer, options: int, domain: int) -> bool:
    """The C API cannot list the domains of options, so add `domain` to a clone of them and try that."""
    clone = copy_to_stack(0)
    environment = copy_to_stack(0)
    status = (
        Api.CloneSessionOptions(api, (options, clone))
        or Api.AddCustomOpDomain(api, (clone[0], domain))
        or Api.DisableProfiling(api, (clone[0],))
        or Api.SetIntraOpNumThreads(api, (clone[0], 1))
        or Api.SetSessionLogSeverityLevel(api, (clone[0], Constant.ORT_LOGGING_LEVEL_FATAL))
        or Api.CreateEnv(api, (Constant.ORT_LOGGING_LEVEL_WARNING, c_string("ortnorm"), environment))
    )
    has_domain = status == 0 and _is_refused_as_duplicate(api, environment[0], clone[0])
    Api.ReleaseStatus(api, (status,))
    Api.ReleaseSessionOptions(api, (clone[0],))
    Api.ReleaseEnv(api, (environment[0],))
    return has_domain


def is_registered_at_address(api: WordPointer, options: int) -> bool:
    """Return whether the library was registered on `options` themselves, and not only on those that they copy."""
    return has_numbered_entry(api, options, c_string(_ADDRESS_KEY_FORMAT), options)


def add_domain_once(api: WordPointer, version: int, options: int, domain: int) -> int:
    """Return an OrtStatus, or 0.

    A config entry marks registered options, but does not prove that they have the domain: Python's
    `get_session_options` copies only the entries, and so does CloneSessionOptions in older runtimes.
    """
    if not is_registered_at_address(api, options):
        add_numbered_entry(api, options, c_string(_ADDRESS_KEY_FORMAT), options, 1)
    elif version < _CLONED_DOMAINS_VERSION:  # `_has_domain` would test a clone that lacks the domain.
        return 0
    if not has_config_entry(api, options, c_string(_REGISTERED_ENTRY)):
        Api.AddSessionConfigEntry(api, (options, c_string(_REGISTERED_ENTRY), c_string("1")))
    elif _has_domain(api, options, domain):
        return 0
    return Api.AddCustomOpDomain(api, (options, domain))
