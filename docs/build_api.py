"""Write api.md from the docstrings."""

import inspect
import re
import textwrap
from pathlib import Path

import jaxpr_rec as pr
from jaxpr_rec.interop import scipy, sklearn

MODULES = pr, pr.density, pr.parametric, pr.classify, pr.criteria, pr.evaluate, pr.plot, scipy, sklearn


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("jaxpr_rec.")


def call(name, function):
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name not in ("self", "cls")]
    line = re.sub(r"<function (\w+) at \w+>", r"\1", f"{name}{inspect.Signature(bare)}")
    return textwrap.fill(line, 116, subsequent_indent="    ", break_on_hyphens=False)


def described(heading, thing):
    doc = inspect.cleandoc(thing.__doc__ or "")
    is_generated = isinstance(thing, type) and doc.startswith(f"{thing.__name__}(")
    return heading + ("" if is_generated or not doc else "\n" + textwrap.indent(doc, "    "))


def of_class(name, cls, is_made_by_users):
    owners = [owner for owner in cls.__mro__ if is_ours(owner)]
    listed = [owner for owner in owners[1:] if any(owner.__name__ in public(module) for module in MODULES)]
    inherited = {key for owner in listed for key in (*dir(owner), *getattr(owner, "__dataclass_fields__", ()))}
    bases = f" extends {', '.join(owner.__name__ for owner in listed)}" if listed else ""
    yield described(call(name, cls) if is_made_by_users else f"class {name}{bases}", cls)
    fields = getattr(cls, "_fields", ()) or getattr(cls, "__dataclass_fields__", ())
    if not is_made_by_users and (fields := [key for key in fields if key[0] != "_" and key not in inherited]):
        yield "Fields: " + ", ".join(fields)
    members = {key: member for owner in reversed(owners) for key, member in vars(owner).items()}
    for key, member in members.items():
        if key[0] != "_" and (key in vars(cls) or key not in inherited):
            if isinstance(member, property):
                yield described(f".{key}", member)
            elif inspect.isfunction(member):
                yield described(call(f".{key}", member), member)


def of_status():
    return "\n".join(f"{status.name}: {status.message}" for status in pr.Status)


def public(module):
    own = (name for name, thing in vars(module).items() if getattr(thing, "__module__", None) == module.__name__)
    names = getattr(module, "__all__", None) or [name for name in own if name[0] != "_"]
    return sorted((name for name in names if is_ours(getattr(module, name))), key=lambda name: (name[0] < "a", name))


def page():
    parts = ["# API reference", "Built from the docstrings by `docs/build_api.py`."]
    for module in MODULES:
        parts += [f"## {module.__name__}", inspect.cleandoc(module.__doc__)]
        for name in public(module):
            thing = getattr(module, name)
            if thing is pr.Status:
                entries = [of_status()]
            elif isinstance(thing, type):
                entries = of_class(name, thing, module in (scipy, sklearn))
            else:
                entries = [described(call(name, thing), thing)]
            parts += [f"### {name}", "```text\n" + "\n\n".join(entries) + "\n```"]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
