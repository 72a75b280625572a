"""One line of the table: a row, the model's answer to it, and how sure that is."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from swift_ext.bridge.serving.batches import Output
from swift_ext.bridge.templates.references import find_media
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data import reviewed
from swift_ext.data.entries import LONGEST_PATH, MediaEntry, as_list
from swift_ext.data.file_tree import kind_of
from swift_ext.data.in_order import RowOrError
from swift_ext.data.records import Record
from swift_ext.errors import RowError
from swift_ext.label.confidence import confidence_of, field_confidences, rounded
from swift_ext.metrics.reference import split_reply
from swift_ext.metrics.replies import after_reasoning
from swift_ext.redaction import redact, redact_urls


@dataclass(frozen=True)
class LineWriter:
    """Words rows and outputs for a table in `folder`. `data.reviewed` reads them back."""

    template: MediaTemplate
    folder: Path
    choices: tuple[str, ...]

    def line(self, row: RowOrError, output: Output | RowError) -> Record:
        """By column. A line that has failed has no answer and no confidence."""
        line = {**self._asked(row), "answer": "", "confidence": None}
        if isinstance(output, RowError):
            return {**line, "error": f"[{output.cause}] {output.message}"}
        answer = after_reasoning(output.text)
        if output.cut:
            return {**line, "error": f"[reply_cut] The reply was cut short. Raise --max_new_tokens. It began: {answer}"}
        if not answer:
            return {**line, "error": "[empty_reply] The model's reply is empty."}
        if not math.isfinite(confidence := confidence_of(output)):
            return {
                **line,
                "error": "[not_answered] The model's probabilities are not finite. Try another --torch_dtype.",
            }
        line.update(answer=answer, confidence=confidence)
        if output.probabilities:
            line["probabilities"] = dict(zip(self.choices, map(rounded, output.probabilities), strict=True))
        elif document := reviewed.object_in(answer):
            confidences = field_confidences(output)
            for path, value in reviewed.fields_of(document.value):
                column = reviewed.column_of(path)
                line.update({column: value, column + reviewed.CONFIDENCE: confidences.get(path)})
            line["model_answer"] = answer
        return line

    def _asked(self, row: RowOrError) -> Record:
        record = row.record
        prompt = {name: record[name] for name in reviewed.PROMPT_KEYS if record.get(name)}
        messages = prompt["messages"] = split_reply(prompt.get("messages") or ())[0]
        questions = [str(message["content"]) for message in messages if message["role"] == "user"]
        asked: Record = {"file": "", "question": questions[-1] if questions else ""}
        media = [(kind, entry) for kind in ("image", "video") for entry in as_list(record.get(f"{kind}s"))]
        is_plain = len(messages) == len(questions) == 1 and prompt.keys() <= {"messages", "images", "videos"}
        if media:
            kind, entry = media[0][0], MediaEntry.of(media[0][1])
            asked["file"] = self._name(record, entry)
            if isinstance(entry.file, dict) and entry.file.get("page"):
                asked["page"] = entry.file["page"]
            is_named = asked["file"] and (kind_of(asked["file"]) or "image") == kind
            is_plain = is_plain and len(media) == 1 and is_named and not entry.options
            if self.template.preparer.untagged == "{tag}":
                # Media that has no tag goes first.
                asked["question"] = asked["question"].removeprefix(f"<{kind}>") or asked["question"]
        if row.origin:
            asked["source"] = redact(str(row.origin))
        if record and not is_plain:
            anchored = self.template.anchored({**record, **prompt})
            asked["prompt"] = cast(Record, redact_urls({name: anchored[name] for name in prompt}))
        return asked

    def _name(self, record: Record, entry: MediaEntry) -> str:
        """A path that leads from the table to the file, or a URL. Empty for media that lies within its row."""
        is_embedded = isinstance(entry.file, dict) and entry.file.get("bytes")
        name = entry.name
        if is_embedded or not isinstance(name, str) or name.startswith("data:") or len(name) > LONGEST_PATH:
            return ""
        if name.lower().startswith(("http://", "https://")):
            return redact(name)
        with suppress(RowError):
            name = find_media(self.template, record, name).path or ""
        is_below = os.path.isabs(name) and Path(name).is_relative_to(self.folder)
        return os.path.relpath(name, self.folder) if is_below else name
