"""Traces as plain data, for the tests that import no framework."""

from ms_pt_compare.schema.trace import CUSTOM, Call, Layer, Node, TensorSpec, Trace, Weight

SHAPE = (2, 8)


def build_chain(*layers):
    """A model that calls its layers in order. Each is (path, kind) or (path, kind, weight shape)."""
    root = Call(0, -1, inputs=[TensorSpec(0, SHAPE, "float32")], has_children=True)
    trace = Trace({"": Layer("", "Net", CUSTOM)}, {}, [root], [Node("input", (), SHAPE, 0)])
    for index, (path, kind, *shapes) in enumerate(layers, 1):
        weights = {"weight": f"{path}.weight"} if shapes else {}
        trace.layers[path] = Layer(path, kind.title(), kind, "", weights)
        trace.weights |= {name: Weight(name, shapes[0], path, "weight", True) for name in weights.values()}
        inputs, outputs = ([TensorSpec(node, SHAPE, "float32")] for node in (index - 1, index))
        trace.calls.append(Call(index, 0, path, 0, kind.title(), kind, {}, weights, inputs, outputs))
        trace.nodes.append(Node(kind, (index - 1,), SHAPE, index, weights=tuple(weights.values())))
    root.outputs = trace.calls[-1].outputs
    return trace


def add_weight(trace, name, shape):
    trace.weights[name] = Weight(name, shape, "", name, True)
    trace.layers[""].weights[name] = name
    return trace
