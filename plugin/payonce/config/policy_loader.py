"""The YAML loader of the policy file."""

from typing import Any

import yaml


class PolicyLoader(yaml.BaseLoader):
    """Reads every scalar as text, so prices stay exact and a tenant named `007` keeps its name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = set()
        for key, _ in node.value:
            if (name := str(key.value).strip()) in names:
                raise yaml.MarkedYAMLError(
                    problem=f"{name!r} appears twice", problem_mark=key.start_mark
                )
            names.add(name)
        mapping = super().construct_mapping(node, deep)
        merged = mapping.pop("<<", None)
        return {**merged, **mapping} if isinstance(merged, dict) else mapping
