"""Names for the pytrees that a user's code defines. Python cannot state their shape, so each is a `Tree`."""

from typing import TypeAlias

from stepstream_proto.tree import Tree

Params: TypeAlias = Tree
"""A policy's weights."""
EnvParams: TypeAlias = Tree
"""The values that an environment takes as an argument, so that they can change with no recompile."""
EnvState: TypeAlias = Tree
"""What an environment carries from step to step."""
Observation: TypeAlias = Tree
Action: TypeAlias = Tree
PolicyState: TypeAlias = Tree
"""What a recurrent policy carries from step to step."""
Extras: TypeAlias = Tree
"""What a policy gives beside its action, to be stored with the step."""
