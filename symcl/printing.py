"""Showing graphs as text or drawings, and values as they are computed."""

import os
from pathlib import Path
from typing import Any

from symcl.compile.ops import Print
from symcl.inspection.text import debugprint, pp

__all__ = ["Print", "debugprint", "pp", "pprint", "pydotprint", "to_networkx"]

pprint = pp

# Pickle names a class or function by its module, which must be a public one.
Print.__module__ = debugprint.__module__ = pp.__module__ = __name__


def to_networkx(graph: Any) -> Any:
    """The graph of variables, or the optimised graph of a function, as a `networkx.MultiDiGraph`.

    Its nodes are numbers with the text attributes `label`, `kind` (input, shared, constant, operation or output),
    `type`, `line` and `kernels`: the numbers of the kernels that compute the operation, once the function has been
    called. An edge has its `position` among the inputs, or is `inner` if it leads from an inner graph to its node.
    """
    from symcl.inspection.graphs import export  # which brings in networkx and the code generator

    return export(graph)


def pydotprint(
    fct: Any,
    outfile: str | os.PathLike[str] | None = None,
    compact: bool = True,
    format: str = "png",
    with_ids: bool = False,
    high_contrast: bool = True,
    cond_highlight: Any = None,
    colorCodes: Any = None,
    max_label_size: int = 70,
    scan_graphs: bool = False,
    var_with_name_simple: bool = False,
    print_output_file: bool = True,
    return_image: bool = False,
) -> bytes | None:
    """Draw a graph into `outfile`, or return the image. With neither, it returns an SVG image that a notebook shows.

    A function is drawn as optimised, and once it has been called, with each operation marked with its kernel.
    The file's suffix, if it has one, chooses the format. Any but "svg" and "dot" needs Graphviz's `dot` program.
    `compact=False` also draws broadcasts and the working out of sizes, and `var_with_name_simple=True` leaves out
    types. Theano's other options for the appearance have no effect.
    """
    from symcl.inspection import drawing
    from symcl.inspection.graphs import export

    if outfile is None and not return_image:
        return drawing.Drawing(drawing.image(export(fct, compact), "svg", with_types=False))
    path = None if outfile is None else Path(outfile)
    format = path.suffix[1:].lower() if path and path.suffix else format
    image = drawing.image(export(fct, compact), format, not var_with_name_simple)
    if path and not return_image:
        (path if path.suffix else path.with_suffix(f".{format}")).write_bytes(image)
    return image if return_image else None
