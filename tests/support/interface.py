"""Describe the public interface as data, so that it can be held against a released one.

To record a release, run this file with that release's fastcloze on the path, and keep what it
prints as `tests/stored/vN/interface.json`.
"""

import dataclasses
import inspect
import json
import sys
from importlib import import_module

import typer.main

import fastcloze
from fastcloze.cli import app


def parameters(function):
    """Each parameter's default, and its place if it can be given by position."""
    described = {}
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        has_default = parameter.default is not parameter.empty
        described[parameter.name] = {
            "default": repr(parameter.default) if has_default else "required",
            "place": None if parameter.kind is parameter.KEYWORD_ONLY else place,
        }
    return described


def commands():
    """For each command, its arguments by position and its options by every spelling."""
    main = typer.main.get_command(app)
    return {name: _flags(command) for name, command in {"fastcloze": main, **main.commands}.items()}


def _flags(command):
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    named = {f"argument {place}": p for place, p in enumerate(arguments)}
    for option in command.params:
        if option not in arguments:
            named |= dict.fromkeys([*option.opts, *option.secondary_opts], option)
    return {
        name: {
            "default": "required" if p.required else repr(p.default),
            "takes_a_value": not getattr(p, "is_flag", False),
            "takes_several": p.multiple or p.nargs == -1,
        }
        for name, p in named.items()
    }


def describe(engine, results):
    """`results` holds one of each object that the public functions return, by a name for it."""
    public = {name: getattr(fastcloze, name) for name in fastcloze.__all__ if name[0] != "_"}
    attributes = [name for name in dir(engine) if name[0] != "_"]
    functions = {name: value for name, value in public.items() if name != "FastclozeError"}
    functions |= {
        f"Engine.{name}": getattr(engine, name)
        for name in attributes
        if inspect.ismethod(getattr(engine, name))
    }
    return {
        "names": fastcloze.__all__,
        "modules": {name: value.__module__ for name, value in public.items()},
        "functions": {name: parameters(function) for name, function in functions.items()},
        "engine_attributes": attributes,
        "fields": {name: [f.name for f in dataclasses.fields(r)] for name, r in results.items()},
        "commands": commands(),
    }


if __name__ == "__main__":
    classes = {
        "Priming": import_module("fastcloze.analysis.priming.study").Priming,
        "Similarity": import_module("fastcloze.analysis.similarity.study").Similarity,
        "Stimuli": import_module("fastcloze.analysis.priming.stimuli").Stimuli,
        "Choices": import_module("fastcloze.analysis.choice.study").Choices,
        "Report": import_module("fastcloze.engine.core").Report,
    }
    print(json.dumps(describe(fastcloze.Engine(sys.argv[1]), classes), indent=1))
