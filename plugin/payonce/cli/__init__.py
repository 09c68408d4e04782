"""The `payonce` command. Each public module here is a subcommand, and is imported lazily."""

import pkgutil
from importlib import import_module

import click


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        names = (module.name for module in pkgutil.iter_modules(__path__))
        return [name for name in names if not name.startswith("_")]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = import_module(f"{__name__}.{cmd_name}")
        if hasattr(module, "__path__"):
            module = import_module(f"{module.__name__}.command")
        command: click.Command = getattr(module, cmd_name)
        return command


@click.group(cls=_LazyCommandGroup)
@click.version_option(package_name="payonce")
def main() -> None:
    """Pay once for each response, and know what you paid."""
