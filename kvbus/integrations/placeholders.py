"""Tensors with a shape and no values, which show what part of a weight a loader reads.

An engine's loader is given whole tensors, takes views of them, and copies a view into a parameter.
A placeholder follows the views on the meta device, and calls its `Reader` only when one's values
are needed. In a dry run those are made up; in the real one they come from what was fetched.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# Gives the values of a view, which is a meta tensor's view of the whole, contiguous weight.
Reader = Callable[[torch.Tensor], torch.Tensor]


def ones(view: torch.Tensor) -> torch.Tensor:
    """A dry run's values. They take no memory, and pass a loader's check of a scale."""
    return torch.ones((), dtype=view.dtype, device="cpu").expand(view.shape)


class DryRun(TorchDispatchMode):
    """Inside it, this thread's writes to a model's parameters and buffers are dropped.

    On leaving, it puts back the modules' attributes and the parameters' `data`. Loaders also copy
    on threads of their own, where no mode applies. There, placeholders drop their own copies into
    the model, and give the run up before made-up values can go anywhere else.

    Attributes:
        given_up: The loader did something that a dry run can't follow, so it shows nothing.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.given_up = False
        self._written: set[int] = set()
        self._thread = threading.current_thread()
        self._data = [(each, each.data) for each in (*model.parameters(), *model.buffers())]
        self._storages = {_storage(data) for _, data in self._data}
        self._tables: list[tuple[Any, Any]] = [
            (table, dict(table))
            for module in model.modules()
            for table in (vars(module), module._parameters, module._buffers)
        ]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not _placeholders(args, kwargs):
            for target in filter(self.drops_write_to, _written(func, args, kwargs)):
                return target if func._schema.returns else None
        return func(*args, **kwargs)

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)  # type: ignore[no-untyped-call]
        for table, before in self._tables:
            table.update(before)
            for name in table.keys() - before.keys():
                del table[name]
        for tensor, data in self._data:
            if _storage(tensor) != _storage(data):
                tensor.data, self.given_up = data, True

    def drops_write_to(self, tensor: torch.Tensor) -> bool:
        if own := _storage(tensor) in self._storages:
            self._written.add(_storage(tensor))
        return own

    def unwritten(self, model: torch.nn.Module) -> list[str]:
        """The names of the parameters that the loader has passed by."""
        weights = ((name, each) for name, each in model.named_parameters() if each.numel() > 1)
        return [name for name, each in weights if _storage(each) not in self._written]

    def give_up(self) -> None:
        self.given_up = True
        raise NotImplementedError("a dry run can't follow this loader")

    def let_values_out(self) -> None:
        if threading.current_thread() is not self._thread:
            self.give_up()


class Placeholder(torch.Tensor):
    """A view of a weight. In a dry run, what is computed from it is a placeholder too."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _view: torch.Tensor
    _read: Reader
    _dry_run: DryRun | None

    def __new__(
        cls, view: torch.Tensor, read: Reader, dry_run: DryRun | None, device: Any = "cpu"
    ) -> Placeholder:
        self = torch.Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device=device
        )
        self._view, self._read, self._dry_run = view, read, dry_run
        return self

    def __init__(self, *_: Any) -> None:
        """`__new__` has done it all."""

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a {self.dtype} weight of shape {tuple(self.shape)}>"

    def numpy(self, *, force: bool = False) -> Any:
        if self._dry_run:  # the array could be written to
            self._dry_run.give_up()
        return self._values().numpy(force=force)

    def tolist(self) -> Any:
        if self._dry_run:
            self._dry_run.let_values_out()
        return self._values().tolist()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # Under inference_mode, `to` and `reshape` come here whole, and may or may not be views.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        first = _placeholders(args, kwargs)[0]
        if func.is_view:
            with torch.inference_mode(first.is_inference()):  # a view must agree with its base
                views = func(first._view, *args[1:], **kwargs)
                return tree_map_only(torch.Tensor, first._with_view, views)
        if first._dry_run:
            return _rehearse(first._dry_run, func, args, kwargs)
        args, kwargs = tree_map_only(cls, cls._values, (args, kwargs))
        return func(*args, **kwargs)

    def _with_view(self, view: torch.Tensor) -> Placeholder:
        return Placeholder(view, self._read, self._dry_run, self.device)

    def _values(self) -> torch.Tensor:
        return (self._read if self.numel() else ones)(self._view).to(self.device)

    def _read_all(self) -> None:
        length = self._view.untyped_storage().nbytes() // self.element_size()
        self._read(self._view.as_strided((length,), (1,), 0))


def _rehearse(dry_run: DryRun, func: Any, args: Any, kwargs: Any) -> Any:
    """Run an operator that reads placeholders, unless it would write to one or to the model."""
    if torch.Tag.inplace_view in func.tags:
        dry_run.give_up()
    written, returns = _written(func, args, kwargs), func._schema.returns
    for changed in _placeholders(written):
        changed._read_all()  # only a whole tensor shows the change through all of its views
    args, kwargs = tree_map_only(Placeholder, Placeholder._values, (args, kwargs))
    for target in written:
        if isinstance(target, Placeholder) or dry_run.drops_write_to(target):
            if func is torch.ops.aten.copy_.default:
                args[1].expand(target.shape)  # raises if the shapes don't fit
            return target if returns else None
    if written or not all("Tensor" in str(each.type) for each in returns):
        dry_run.let_values_out()
        return func(*args, **kwargs)

    def made_up(result: torch.Tensor) -> Placeholder:
        return Placeholder(torch.empty_like(result, device="meta"), ones, dry_run, result.device)

    return tree_map_only(torch.Tensor, made_up, func(*args, **kwargs))


def _placeholders(*values: Any) -> list[Placeholder]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Placeholder)]


def _written(func: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors that an operator's schema says it changes."""
    if not func._schema.is_mutable:
        return []
    declared = func._schema.arguments
    given = {**{each.name: value for each, value in zip(declared, args, strict=False)}, **kwargs}
    names = [each.name for each in declared if each.alias_info and each.alias_info.is_write]
    leaves = tree_leaves([given.get(name) for name in names])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
