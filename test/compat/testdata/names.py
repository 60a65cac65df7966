"""Prints facts, one a line, about the kvregistry on PYTHONPATH.

The argument is a release's source directory. It says which modules and names are public, so a name may move to another
module as long as it can still be imported from the old one.
"""

import ast
import importlib
import importlib.machinery
import inspect
import pathlib
import sys
import types

# Names that a module's __getattr__ loads on demand.
LAZY = {"kvregistry.vllm": ["NixlConnector"]}
PROTOCOLS = {f"__{name}__" for name in ("enter", "exit", "aenter", "aexit", "iter", "next", "aiter", "anext", "len")}


class StandInModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        return type(name, (), {"__module__": self.__name__})


class StandInFinder:
    """Lets the connector be imported without vLLM: each name in these packages is an empty class."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("vllm", "msgspec", "torch", "zmq"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return StandInModule(spec.name)

    def exec_module(self, module):
        pass


def public_names(path):
    """Is __all__, or else what the file itself defines, without its type variables."""
    names = []
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign) and "TypeVar(" not in ast.unparse(node):
            name = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            if name == "__all__":
                return ast.literal_eval(node.value)
            names.append(name)
    return [name for name in names if not name.startswith("_")]


def describe_arguments(name, function):
    for position, p in enumerate(inspect.signature(function).parameters.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            print(name, "takes", p.kind.description, "arguments")
            continue
        if p.kind != p.KEYWORD_ONLY:
            print(name, "takes", p.name, "at position", position)
        if p.kind != p.POSITIONAL_ONLY:
            print(name, "takes", p.name, "by keyword")
        if p.default is p.empty:
            print(name, "requires", p.name)


def attributes(cls):
    """Has the class's own members, its fields, and what its methods assign to self."""
    assigned = {
        node.attr
        for node in ast.walk(ast.parse(inspect.getsource(cls)))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    return {*vars(cls), *inspect.get_annotations(cls), *assigned}


def describe_class(name, cls):
    if inspect.isfunction(cls.__init__):
        describe_arguments(name, cls)
    for base in cls.__mro__:
        if not base.__name__.startswith("_"):
            print(name, "is a", base.__name__)
        if base.__module__.partition(".")[0] != "kvregistry":
            continue
        for member in attributes(base):
            if member in PROTOCOLS:
                print(f"{name}.{member}")
            elif not member.startswith("_"):
                describe(f"{name}.{member}", getattr(cls, member, None))


def describe(name, value):
    print(name)
    if inspect.isclass(value):
        describe_class(name, value)
    elif inspect.isfunction(value) or inspect.ismethod(value):
        is_async = inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value)
        print(name, "is an async function" if is_async else "is a plain function")
        describe_arguments(name, value)


def main(release):
    sys.meta_path.insert(0, StandInFinder())
    for path in sorted(release.glob("kvregistry/**/*.py")):
        module_name = ".".join(path.relative_to(release).with_suffix("").parts).removesuffix(".__init__")
        if "._" in module_name:
            continue
        module = importlib.import_module(module_name)
        for name in [*public_names(path), *LAZY.get(module_name, ())]:
            if hasattr(module, name):
                describe(f"{module_name}.{name}", getattr(module, name))
            if name in getattr(module, "__all__", ()):
                print(module_name, "exports", name)


main(pathlib.Path(sys.argv[1]))
