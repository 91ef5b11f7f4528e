"""The arguments and options that several commands share."""

from typing import Annotated

import typer

ConfigArgument = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML or JSON config file.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in workers.count=4."),
]
AddressOption = Annotated[
    str | None, typer.Option("--address", help="The Ray cluster. Default: this machine.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
