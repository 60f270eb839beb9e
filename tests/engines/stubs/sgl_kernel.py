"""SGLang imports its compiled kernels by name, and calls none of them for a small Llama on a plain CPU."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_args, **_kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not available on this CPU")

    return missing
