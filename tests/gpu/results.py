"""A pytest plugin for runs that may be cut short.

The most telling tests go first, and each result is written to a file at once, with its traceback
and its warnings. pytest itself would keep those until the end.
"""

from pathlib import Path

# Between them, these touch every path that only hardware can prove.
FIRST = [
    "test_kernels.py::test_attention_passes_its_check_and_equals_aten[bfloat16",
    "test_kernels.py::test_attention_passes_its_check_and_equals_aten[4 bits",
    "test_kernels.py::test_weights_pass_their_check_and_equal_aten",
    "test_parity.py::test_torch[llama-inductor]",
    "test_onnx.py::test_onnx[llama-{}]",
    "test_onnx.py::test_onnx[llama-{'enable_cuda_graph': 1}]",
    "test_kernels.py::test_attention_passes_its_check_and_equals_aten",
    "test_parity.py::test_torch[gpt_oss-inductor]",
    "test_parity.py::test_half_precision",
    "test_parity.py::test_quantized_weights",
    "test_parity.py::test_torch_with_other_settings[{'budget': 320, 'kv_bits': 4}]",
    "test_steps.py::test_torch_finds_no_wait_in_a_step[llama]",
    "test_cuda_graphs.py",
    "test_kernels.py::test_attention_passes_its_check_and_equals_aten",
]


def pytest_addoption(parser):
    parser.addoption("--results", type=Path, help="write each result to this file as it comes")


def pytest_configure(config):
    is_worker = hasattr(config, "workerinput")  # which sends its reports to xdist's controller
    if config.option.results and not is_worker:
        config.pluginmanager.register(Recorder(config.option.results))


def pytest_collection_modifyitems(items):
    def rank(item):
        return next((i for i, name in enumerate(FIRST) if name in item.nodeid), len(FIRST))

    items.sort(key=rank)


class Recorder:
    def __init__(self, path):
        self.path = path
        path.write_text("")

    def write(self, text):
        with self.path.open("a") as file:
            print(text, file=file)

    def pytest_collectreport(self, report):
        if report.failed:
            self.write(f"FAILED to collect {report.nodeid}\n{report.longreprtext}")

    def pytest_runtest_logstart(self, nodeid):
        self.write(f"started {nodeid}")

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.write(f"{report.outcome.upper()} {report.nodeid} in {report.duration:.1f} s")
        if not report.passed:
            self.write(f"{report.longreprtext}\n{report.capstderr}")

    def pytest_warning_recorded(self, warning_message, nodeid):
        if warning_message.category is UserWarning:  # as when a kernel or a capture is given up
            self.write(f"warning in {nodeid}: {warning_message.message}")
