"""Binds our arrays to a session's inputs and outputs, so that the state stays where it is.

The *state* is the cache's arrays, and a *step* is one run of the model on some tokens of each row.

Binding an input does not always share its memory. If the nodes that read it run on another device,
ONNX Runtime copies it there at once, and never looks at the original again. So with any provider
but the CPU's, inputs are bound anew for each run, once they hold their values.
"""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
import onnxruntime as ort

from ....layout import FEATURES, HIDDEN, LOGITS, StepInputs, dtype_name, output_name
from ....layout.formats.onnx_manifest import HELD, StepGraph
from ....runtime import Array, Device, Job, State, StepOutput
from .sessions import CPU, bind

NO_GRAPH = -1  # the id of a run that is not captured as a CUDA graph


class StepSession(NamedTuple):
    """A loaded step graph, and what is needed to make buffers for it."""

    session: ort.InferenceSession
    graph: StepGraph
    device: Device
    hidden_width: int


class StepBinding:
    """The buffers of a step with given shapes and state. Decode uses one for many steps.

    ``graph_id`` is the CUDA graph that its runs replay, or None if the session captures none.
    """

    def __init__(
        self, step: StepSession, inputs: StepInputs[np.ndarray], state: State, graph_id: int | None
    ) -> None:
        graph = step.graph
        device = step.device
        self.session = step.session
        self.device = device
        self.binding = self.session.io_binding()
        self.input_names = {spec.name for spec in graph.inputs}
        # ONNX Runtime captures only a graph that has all its data on the GPU.
        is_captured = graph_id not in (None, NO_GRAPH)
        self.stays_bound = is_captured or self.session.get_providers() == [CPU]

        self._step = step
        self.reshape(inputs)
        if self.stays_bound:
            self._bind_inputs(state)
        written = {spec.name for spec in graph.outputs}
        self.apart = {  # buffers for the state that cannot be updated in place
            name: device.array(x)
            for name, x in state.items()
            if output_name(name) in written and name not in graph.in_place
        }
        self._bind_outputs({output_name(name): x for name, x in (state | self.apart).items()})

        self.options = None
        if graph_id is not None:
            self.options = ort.RunOptions()
            self.options.add_run_config_entry("gpu_graph_id", str(graph_id))
        if is_captured:  # capturing runs the step several times, so it runs on padding alone
            device.wait()
            self.session.run_with_iobinding(self.binding, self.options)

    def reshape(self, inputs: StepInputs[np.ndarray]) -> Self:
        """Make new buffers for a step of another size. The state's many arrays stay bound."""
        device = self.device
        # The inputs lie side by side, so that one copy takes them all to the device.
        ends = np.cumsum([x.size for x in inputs]).tolist()
        self.packed_inputs = device.array(np.zeros(ends[-1], np.int64))
        self.inputs = {
            name: self.packed_inputs[end - x.size : end].reshape(x.shape)
            for name, x, end in zip(inputs._fields, inputs, ends, strict=True)
        }
        if self.stays_bound:
            self._bind_inputs(self.inputs)

        outputs = self._step.graph.outputs
        logits = outputs[0]
        self.logits = device.empty((len(inputs.pick), int(logits.shape[1])), logits.dtype)
        self.hidden = device.empty((len(inputs.pick), self._step.hidden_width), logits.dtype)
        self.features = None
        if spec := next((spec for spec in outputs if spec.name == FEATURES), None):
            vectors, width = map(int, spec.shape[1:])
            self.features = device.empty((inputs.tokens.size, vectors, width), "float32")
        self._bind_outputs({LOGITS: self.logits, HIDDEN: self.hidden, FEATURES: self.features})
        return self

    def run(
        self,
        inputs: StepInputs[np.ndarray],
        state: State,
        optional: Mapping[str, Array] | None = None,
    ) -> StepOutput:
        """Run a step, with any optional inputs by name. The next run overwrites the output."""
        self.packed_inputs[...] = self.device.array(np.concatenate(inputs, axis=None))
        self.device.wait()  # ONNX Runtime works on a stream of its own
        if not self.stays_bound:
            self._bind_inputs(self.inputs | state)
        for name, array in (optional or {}).items():
            bind(self.binding.bind_input, name, array, self.device)
        self.session.run_with_iobinding(self.binding, self.options)
        for name, new in self.apart.items():
            state[name][...] = new
        return StepOutput(self.logits, self.features)

    def _bind_inputs(self, arrays: Mapping[str, Array]) -> None:
        for name, array in arrays.items():
            if name in self.input_names:
                bind(self.binding.bind_input, name, array, self.device)

    def _bind_outputs(self, arrays: Mapping[str, Array]) -> None:
        for spec in self._step.graph.outputs:
            if spec.name in arrays:
                bind(self.binding.bind_output, spec.name, arrays[spec.name], self.device)


class EvictionBinding:
    """The buffers for the results of one kind of eviction, which jobs of that kind share."""

    def __init__(
        self, session: ort.InferenceSession, like: Job, device: Device, reserves_slots: bool
    ) -> None:
        self.session = session
        self.binding = session.io_binding()
        self.device = device
        self.reserves_slots = reserves_slots
        self.inputs = [spec.name for spec in session.get_inputs()]  # the position, then the state
        self.results = [device.empty(x.shape, dtype_name(x.dtype)) for x in like.arrays]
        for spec, result in zip(session.get_outputs(), self.results, strict=True):
            bind(self.binding.bind_output, spec.name, result, device)

    def run(self, job: Job) -> None:
        position, reserved = self.device.array(np.array([[job.position], [job.held]], np.int64))
        self.device.wait()  # ONNX Runtime works on a stream of its own
        if self.reserves_slots:
            bind(self.binding.bind_input, HELD, reserved, self.device)
        for name, array in zip(self.inputs, [position, *job.arrays], strict=True):
            bind(self.binding.bind_input, name, array, self.device)
        self.session.run_with_iobinding(self.binding)
        for array, result in zip(job.arrays, self.results, strict=True):
            array[...] = result
