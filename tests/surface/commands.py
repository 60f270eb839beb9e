"""Describes the command line. It also runs as a script, on a release."""

import json

from typer.main import get_command

from tokentape.cli import app


def describe(app):
    root = get_command(app)
    surface = _command("tokentape", root)
    for name, command in root.commands.items():
        surface |= _command(f"tokentape {name}", command)
    return surface


def _command(subject, command):
    surface = {subject: ["command"]}
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        if parameter in arguments:
            surface[f"{subject} > argument {arguments.index(parameter) + 1}"] = _facts(parameter)
        else:
            flag, *others = (*parameter.opts, *parameter.secondary_opts)
            spellings = [f"also {other}" for other in others]
            surface[f"{subject} > {flag}"] = [*_facts(parameter), *spellings, *_variables(command, parameter)]
    return surface


def _facts(parameter):
    facts = ["switch" if getattr(parameter, "is_flag", False) else "takes a value"]
    if parameter.multiple or parameter.nargs == -1:
        facts.append("repeats")
    facts.append("required" if parameter.required else f"default {parameter.default}")
    return facts


def _variables(command, option):
    names = [option.envvar] if isinstance(option.envvar, str) else list(option.envvar or ())
    if prefix := command.context_settings.get("auto_envvar_prefix"):
        names.append(f"{prefix}_{option.name.upper()}")
    return [f"variable {name}" for name in names]


if __name__ == "__main__":
    print(json.dumps(describe(app)))
