"""Writing ONNX nodes directly, and inserting them into a converted model."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

#: The domain of the operators that only ONNX Runtime has.
CONTRIB_DOMAIN = "com.microsoft"


class OnnxGraphBuilder:
    """Collects nodes and constants in topological order. Tensors are referred to by name.

    Args:
        prefix: Starts every generated name, to keep it distinct from those of the surrounding graph.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []

    def add_node(
        self, op_type: str, *inputs: str | np.ndarray | np.generic, domain: str = "", **attributes: Any
    ) -> str:
        """Add a node with one output, and return that output's name.

        Args:
            op_type: The operator.
            inputs: Tensor names, "" for an omitted optional input, or constants. float64 is stored as float32.
            domain: The operator's domain.
            attributes: The node's attributes.
        """
        name = f"{self._prefix}/{op_type}_{len(self.nodes)}"
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self.nodes.append(helper.make_node(op_type, input_names, [name], name, domain=domain, **attributes))
        return name

    def _add_constant(self, value: np.ndarray | np.generic) -> str:
        name = f"{self._prefix}/constant_{len(self.initializers)}"
        array = np.asarray(value, np.float32 if value.dtype == np.float64 else None)
        self.initializers.append(numpy_helper.from_array(array, name))
        return name


def insert_subgraph(
    host: onnx.ModelProto, subgraph: OnnxGraphBuilder, sources: Iterable[str], result: str, placeholder: str
) -> onnx.ModelProto:
    """Return a copy of `host` in which a subgraph computes one of its inputs from some of its outputs.

    Args:
        host: The surrounding model.
        subgraph: The nodes to insert.
        sources: The outputs of `host` that the subgraph reads. They stop being outputs.
        result: The subgraph's result.
        placeholder: The input of `host` that `result` replaces.
    """
    sources, graph = set(sources), host.graph
    upstream_tensors = set(sources)
    for node in reversed(graph.node):
        if upstream_tensors.intersection(node.output):
            upstream_tensors.update(filter(None, node.input))
    nodes = [
        *(node for node in graph.node if upstream_tensors.intersection(node.output)),
        *subgraph.nodes,
        helper.make_node("Identity", [result], [placeholder], placeholder),
        *(node for node in graph.node if upstream_tensors.isdisjoint(node.output)),
    ]
    merged = helper.make_graph(
        nodes,
        graph.name,
        [value for value in graph.input if value.name != placeholder],
        [value for value in graph.output if value.name not in sources],
        [*graph.initializer, *subgraph.initializers],
        value_info=[value for value in graph.input if value.name == placeholder],
    )
    opsets = list(host.opset_import)
    if any(node.domain == CONTRIB_DOMAIN for node in subgraph.nodes):
        opsets.append(helper.make_opsetid(CONTRIB_DOMAIN, 1))
    return helper.make_model(merged, opset_imports=opsets, ir_version=host.ir_version)
