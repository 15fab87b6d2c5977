"""Forward hooks and pre-hooks: functions that observe or replace a module's inputs and output."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, eq=False)
class Hook:
    """A registered function, which runs before `forward` if `is_pre_hook`, and otherwise after."""

    function: Callable[..., Any]
    is_pre_hook: bool
    with_kwargs: bool


class RemovableHandle:
    """The registration of `hook` on `module`. As a context manager, it removes the hook on exit.

    Both adding and removing rebind `module._hooks`, which invalidates a graph that was recorded.
    """

    def __init__(self, module: Any, hook: Hook, prepend: bool) -> None:
        self.module, self.hook = module, hook
        module._hooks = (hook, *module._hooks) if prepend else (*module._hooks, hook)

    def remove(self) -> None:
        """Unregister the hook. A second call does nothing."""
        self.module._hooks = tuple(hook for hook in self.module._hooks if hook is not self.hook)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def call_with_hooks(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Return `module.forward(*args, **kwargs)`. A hook's result replaces them unless it is None."""
    hooks: tuple[Hook, ...] = module._hooks  # a hook may remove itself
    for hook in hooks:
        if hook.is_pre_hook and hook.with_kwargs:
            args, kwargs = hook.function(module, args, kwargs) or (args, kwargs)
        elif hook.is_pre_hook and (result := hook.function(module, args)) is not None:
            args = result if isinstance(result, tuple) else (result,)
    output = module.forward(*args, **kwargs)
    for hook in hooks:
        if not hook.is_pre_hook:
            inputs = (args, kwargs) if hook.with_kwargs else (args,)
            if (result := hook.function(module, *inputs, output)) is not None:
                output = result
    return output
