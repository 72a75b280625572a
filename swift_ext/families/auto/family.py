"""What swift_ext registers for `auto_ext`."""

from __future__ import annotations

from swift_ext.families.auto.prepare import AutoPreparer
from swift_ext.families.spec import Family, PromptFormat
from swift_ext.modeling.any_model.model import AnyModel

AUTO = Family(
    name="auto_ext",
    hub_id="",
    model=AnyModel,
    preparer=AutoPreparer,
    # ms-swift wants a format that takes a system prompt and several turns. The chat template writes the text.
    prompt=PromptFormat(prefix=[], prompt=["{{QUERY}}"], chat_sep=[], suffix=[], system_prefix=["{{SYSTEM}}"]),
    claims_architecture=False,
)
