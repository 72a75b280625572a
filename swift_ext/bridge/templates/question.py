"""A row as the question that it asks."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from swift.template import StdTemplateInputs, TemplateInputs

from swift_ext.bridge.templates.encoded import row_plan
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.bridge.templates.sequences import PlannedInputs
from swift_ext.data.records import Record
from swift_ext.geometry.plan import RowPlan
from swift_ext.metrics.reference import split_reply
from swift_ext.runner.prompts import Prompt


@dataclass(frozen=True, eq=False)
class Question(Prompt):
    """A prompt, with ms-swift's record of its row, which that reads when it decodes a reply."""

    inputs: StdTemplateInputs = field(kw_only=True)

    @classmethod
    def of(cls, template: MediaTemplate, row: Record, *, passage: bool = False) -> Question:
        """The row without its last reply. Raises a `RowError` if it cannot be asked."""
        asked = {
            name: value for name, value in row.items() if not name.startswith(("rejected_", "positive_", "negative_"))
        }
        with template.adding_origin(row):
            if template.family.task == "causal_lm":
                asked["messages"], _ = split_reply(asked["messages"])
            given = TemplateInputs.from_dict(asked) if passage else asked
            if passage:
                PlannedInputs.of(given.chosen).side = "passage"  # type: ignore[union-attr]
            encoded = template.plan(given, return_template_inputs=True)
            plan = row_plan(encoded)
            question = cls(RowPlan(plan.ids, spans=plan.spans), inputs=encoded["template_inputs"])
            # Hashing reads the files, so an unreadable one fails its row here.
            assert question.key
        return question

    def blanked(self) -> Question:
        return replace(self, blank=True)
