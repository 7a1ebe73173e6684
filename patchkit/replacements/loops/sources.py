"""Source strings, derived from ordinary modules. This reads their files, and so imports no torch."""

from pathlib import Path

_FORMULA = Path(__file__).parents[2] / "kernels" / "losses" / "grpo_formula.py"


def grpo_compute_loss_slow() -> str:
    """`grpo_compute_loss` under `torch.compile`, with the imports that it needs."""
    import libcst as cst

    module = cst.parse_module(_FORMULA.read_text(encoding="utf-8"))
    _docstring, *imports, function = module.body
    compiled = cst.ensure_type(function, cst.FunctionDef).with_changes(
        name=cst.Name("grpo_compute_loss_slow"),
        decorators=[cst.Decorator(cst.parse_expression("torch.compile(dynamic=True)"))],
    )
    return module.with_changes(body=[*imports, compiled]).code.lstrip()
