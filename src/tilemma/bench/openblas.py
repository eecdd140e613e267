"""The variables that choose OpenBLAS's kernels. It reads them once, when NumPy is imported."""

from collections.abc import Mapping

from threadpoolctl import threadpool_info

_CORE_TYPE = "OPENBLAS_CORETYPE"
_L2_SIZE = "OPENBLAS_L2_SIZE"


def fair_environment(environment: Mapping[str, str], core_type: str | None) -> dict[str, str]:
    """The environment in which OpenBLAS chooses for itself, or is held to `core_type`."""
    fair = {name: value for name, value in environment.items() if name not in (_CORE_TYPE, _L2_SIZE)}
    return fair | {_CORE_TYPE: core_type} if core_type else fair


def core_type_in_use() -> str | None:
    """None when NumPy uses another BLAS."""
    libraries = threadpool_info()
    return next((each["architecture"] for each in libraries if each["internal_api"] == "openblas"), None)
