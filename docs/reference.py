"""Write the API reference to a file, from the signatures and docstrings that Griffe reads: `make docs`."""

import re
import sys
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
WIDTH = 110

INTRODUCTION = """\
# API reference

Look up a call's arguments, result and errors here. The page is generated from the docstrings by `make docs`. Times are
seconds since the epoch. [Limits](guide.md#limits) are in the guide. The [framework stores](frameworks.md) and the
[interface for writing one](adapters.md) have their own pages.

A repository and a run both have the calls of [`Operations`](#operations), so `Operations.load` is `repo.load`. Its
attributes lead to the [control plane](#control-plane), which is what a session holds besides its messages:
`Inbox.deliver` is `repo.inbox.deliver`."""

# Each section lists these names first. The others follow by name, in the section for their kind.
FIRST = {
    "Opening a store": ["open", "restore", "PersistencePolicy"],
    "Repositories and runs": ["operations.Operations", "SessionRepository", "Execution", "Worker"],
    "Sessions and messages": ["DurableSession", "Stream", "Session", "Message", "mask"],
}
ALIAS_MODULES = [
    "control.permissions",
    "model.control",
    "model.header",
    "model.message",
    "model.where",
    "results",
    "transfer.importing",
]


def signature(name, parameters, returns=None, prefix=""):
    """One line if it fits, or else a line for each parameter."""
    end = ")" + (f" -> {returns}" if returns else "")
    line = f"{prefix}{name}({', '.join(parameters)}{end}"
    if len(line) > WIDTH:
        line = "\n".join([f"{prefix}{name}(", *(f"    {parameter}," for parameter in parameters), end])
    return line


def declaration(name, annotation, default=None):
    return name + (f": {annotation}" if annotation else "") + (f" = {default}" if default is not None else "")


def parameters(function):
    kinds, found = griffe.ParameterKind, []
    for parameter in function.parameters:
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        if parameter.kind is kinds.keyword_only and not any(text.startswith("*") for text in found):
            found.append("*")
        if parameter.name not in ("self", "cls"):
            found.append(
                declaration(stars + parameter.name, parameter.annotation, None if stars else parameter.default)
            )
    return found


def code(text):
    text = re.sub(r"Stored\[(.*)\]", r"\1", re.sub(r"\b(builtins|contextlib|control)\.", "", text))
    text = text.replace("StorePersistence", "RuntimeSessionPersistence")  # the public class that it implements
    return f"```pyi\n{text}\n```"


def prose(thing):
    return [thing.docstring.value] if thing.docstring else []


def describe_function(function, name, level):
    prefix = "async " if "async" in function.labels else ""
    text = signature(function.name, parameters(function), function.returns, prefix)
    return [f"{'#' * level} `{name}`", code(text), *prose(function)]


def describe_attribute(attribute):
    """An attribute that is set to a handle, as `repo.inbox` is, has that handle's type."""
    made = attribute.value.function if isinstance(attribute.value, griffe.ExprCall) else None
    return declaration(attribute.name, attribute.annotation or made)


def is_named_tuple(cls):
    return any(str(base) == "NamedTuple" for one in (cls, *cls.mro()) for base in one.bases)


def describe_class(cls, name):
    members = [member for key, member in cls.members.items() if not key.startswith("_")]
    attributes = [member for member in members if member.is_attribute]
    fields = [member for member in attributes if not member.docstring]
    if is_named_tuple(cls):
        fields = [field for field in cls.all_members.values() if field.is_attribute and not field.is_private]
        fields = [field for field in fields if not field.docstring]
        lines = [signature(cls.name, [declaration(field.name, field.annotation, field.value) for field in fields])]
    else:
        # Users make only the classes whose constructor takes no internal object.
        made = parameters(cls["__init__"]) if "__init__" in cls.members else []
        if made and not made[0].startswith(("access:", "fence:")):
            lines = [signature(cls.name, made)]
        else:
            shown = [str(base) for base in cls.bases if str(base) != "Handle"]
            lines = [f"class {cls.name}" + (f"({', '.join(shown)})" if shown else "")]
        lines += [f"    {describe_attribute(field)}" for field in fields]
    parts = [f"### `{name}`", code("\n".join(lines)), *prose(cls)]
    for member in members:
        if member.is_function:
            parts += describe_function(member, f"{cls.name}.{member.name}", 4)
        elif member.is_attribute and member.docstring:
            parts += [f"#### `{cls.name}.{member.name}`", code(describe_attribute(member)), *prose(member)]
    return parts


def describe(thing, name):
    return describe_function(thing, name, 3) if thing.is_function else describe_class(thing, name)


def describe_aliases(package, signatures):
    """The definitions of the type names that the signatures use and the page has no entry for."""
    defined = {}
    for module in ALIAS_MODULES:
        for name, member in package[module].members.items():
            if not member.is_alias and member.is_attribute:
                defined[name] = f"{name} = {member.value}"
    used = set(re.findall(r"\w+", signatures)) & defined.keys()
    used |= set(re.findall(r"\w+", " ".join(defined[name] for name in used))) & defined.keys()
    return [
        "What the other names in the signatures stand for. An `SDKObject` is a provider SDK's message or block.",
        code("\n".join(defined[name] for name in sorted(used))),
    ]


def section_of(cls):
    if cls.module.name == "errors":
        return "Errors"
    return "Control plane" if cls.functions and not is_named_tuple(cls) else "Arguments and results"


def render():
    package = griffe.load("tlstore", search_paths=[ROOT], allow_inspection=False, try_relative_path=False)
    sections = {title: [] for title in [*FIRST, "Control plane", "Arguments and results", "Errors"]}
    for title, names in FIRST.items():
        for name in names:
            sections[title] += describe(package[name], name.rpartition(".")[2])
    for name in sorted(set(package.exports).difference(*FIRST.values())):
        target = package[name].final_target
        sections[section_of(target)] += describe(target, name)

    atomically = package["aio.SessionRepository"].all_members["atomically"]
    sections["`tlstore.aio`"] = [*prose(package["aio"]), *describe(atomically, "atomically")]

    transfer = sections["`tlstore.transfer`"] = prose(package["transfer"])
    for name in sorted(package["transfer"].exports, key=str.swapcase):
        transfer += describe(package["transfer"][name], f"transfer.{name}")

    page = "\n".join(part for body in sections.values() for part in body if part.startswith("```"))
    sections["Type aliases"] = describe_aliases(package, page)

    contents = " · ".join(f"[{title}](#{re.sub('[`.]', '', title).lower().replace(' ', '-')})" for title in sections)
    parts = [INTRODUCTION, contents]
    for title, body in sections.items():
        parts += [f"## {title}", *body]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(render(), encoding="utf-8")
