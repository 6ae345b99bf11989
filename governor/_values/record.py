"""Immutable, typed records. They stand in for dataclasses, whose import would double the size of a keeper."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, ClassVar, Self, dataclass_transform

    @dataclass_transform(frozen_default=True)
    class Record:
        _fields: ClassVar[tuple[str, ...]]

        def _asdict(self) -> dict[str, Any]: ...
        def _replace(self, **changes: Any) -> Self: ...
        def _plain(self) -> tuple[Any, ...]: ...
        @classmethod
        def _from_plain(cls, values: tuple[Any, ...]) -> Self: ...

else:
    from _collections import _tuplegetter

    _BY_NAME = {}

    class _RecordType(type):
        def __new__(cls, name, bases, namespace):
            own = namespace.get("__annotations__", {})
            fields = (*getattr(bases[0], "_fields", ()), *own)
            defaults = getattr(bases[0], "_defaults", {}) | {key: namespace[key] for key in own if key in namespace}
            nested = {fields.index(key): _BY_NAME[kind] for key, kind in own.items() if kind in _BY_NAME}
            namespace |= {key: _tuplegetter(fields.index(key), None) for key in own}
            namespace |= {"__slots__": (), "_fields": fields, "_defaults": defaults}
            namespace["_nested"] = getattr(bases[0], "_nested", {}) | nested
            _BY_NAME[name] = super().__new__(cls, name, bases, namespace)
            return _BY_NAME[name]

    class Record(tuple, metaclass=_RecordType):
        """Each annotation in a subclass is a field, and a value beside it is the default."""

        def __new__(cls, *values, **named):
            if named or len(values) != len(cls._fields):
                rest = cls._fields[len(values) :]
                given = cls._defaults | named
                try:
                    values += tuple(map(given.__getitem__, rest))
                except KeyError as error:
                    raise TypeError(f"{cls.__name__} needs a value for {error}") from None
                if len(values) != len(cls._fields) or named.keys() - rest:
                    raise TypeError(f"{cls.__name__} has only the fields {', '.join(cls._fields)}")
            return tuple.__new__(cls, values)

        def __bool__(self):
            return True

        def __repr__(self):
            return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in self._asdict().items())})"

        def _asdict(self):
            return dict(zip(self._fields, self, strict=True))

        def _replace(self, **changes):
            return type(self)(**self._asdict() | changes)

        def _plain(self):
            """The values as tuples that marshal takes."""
            if not self._nested:
                return tuple(self)
            values = list(self)
            for index in self._nested:
                values[index] = values[index]._plain()
            return tuple(values)

        @classmethod
        def _from_plain(cls, values):
            if cls._nested:
                values = list(values)
                for index, kind in cls._nested.items():
                    values[index] = kind._from_plain(values[index])
            return tuple.__new__(cls, values)
