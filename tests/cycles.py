"""A contract for import-linter: no module may import itself by way of others.

Its own ``acyclic_siblings`` overlooks a cycle through a package's ``__init__``.
"""

import graphlib

from importlinter import Contract, ContractCheck, output


class NoCycles(Contract):
    """Counts every import, also one inside a function or under ``TYPE_CHECKING``."""

    def check(self, graph, verbose):
        imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
        try:
            graphlib.TopologicalSorter(imports).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"cycle": error.args[1][::-1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" -> ".join(check.metadata["cycle"]))
