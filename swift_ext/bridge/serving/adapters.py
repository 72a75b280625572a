"""Has ms-swift's engine load the adapter that a request names."""

from __future__ import annotations

from swift.infer_engine import AdapterRequest, TransformersEngine

from swift_ext.runner.adapters import BASE, exclusive


def load_adapter(engine: TransformersEngine, request: AdapterRequest | None) -> str | None:
    """The name to give `switched` for an `AdapterRequest`. The engine loads an adapter when it is first asked for."""
    with exclusive(engine.template.get_base_model(engine.model)):
        engine._get_adapter_names(request)
        if request is not None:
            return str(request.name)
        # An adapter that was loaded with the model, and not by name, is part of that model.
        return BASE if getattr(engine.model, "active_adapter", None) in list(engine._adapters_pool) else None
