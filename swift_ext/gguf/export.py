"""From a checkpoint to a folder for llama.cpp and Ollama."""

from __future__ import annotations

import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from swift_ext.bridge.serving.checkpoints import Checkpoint, CheckpointSettings, SharedModel
from swift_ext.bridge.templates.rows import MediaTemplate
from swift_ext.data.chat_templates import PublishedTemplate
from swift_ext.errors import SetupError
from swift_ext.gguf import tools
from swift_ext.gguf.modelfile import modelfile
from swift_ext.json_files import optional_json, write_json
from swift_ext.launch import PYTHON_MODULE, as_argument
from swift_ext.modeling.own_models import OwnModel
from swift_ext.outputs import OutputFolder
from swift_ext.saving import complete
from swift_ext.vllm.chat_template import chat_template

MODEL, PROJECTOR, CHAT_TEMPLATE, MODELFILE = "model.gguf", "mmproj.gguf", "chat_template.jinja", "Modelfile"
MEDIA_MARKER = "<__media"
"""How the text begins that llama.cpp puts in an image's place."""


def export(checkpoint: Checkpoint, words: Sequence[str], llama_cpp: tools.LlamaCpp, output: OutputFolder) -> None:
    """Say what llama.cpp will do otherwise than training, convert, and print how to serve the result."""
    member = CheckpointSettings(checkpoint, words)
    template = SharedModel([member]).template
    if issubclass(template.family.model, OwnModel):
        raise SetupError(f"llama.cpp has no {template.family.name}. Serve it with `swift-ext deploy`, or on vLLM.")
    differences = list(template.preparer.on_llama_cpp().differences)
    if llama_cpp.weight_type not in ("F32", "F16", "BF16"):
        differences.append(f"{llama_cpp.weight_type} rounds the weights, which changes some answers.")
    if differences:
        print(
            "On llama.cpp, this will differ from training:",
            *(f"- {each}" for each in differences),
            sep="\n",
            flush=True,
        )

    with output.open([MODELFILE]) as folder, tempfile.TemporaryDirectory(dir=folder) as scratch:
        source = _whole_model(member, words, template, Path(scratch, output.path.absolute().name))
        print("Converting.", flush=True)
        llama_cpp.convert(source, folder / MODEL, folder / PROJECTOR)
        (folder / CHAT_TEMPLATE).write_text(_chat_template(template, source), encoding="utf-8")
        if not template.preparer.runs_own_forward:
            system = template.template_meta.default_system
            text = modelfile(template.family, [MODEL, PROJECTOR], system, template.reply_prefix)
            (folder / MODELFILE).write_text(text, encoding="utf-8")
    print(_how_to_serve(output.path, template, member))


def _whole_model(member: CheckpointSettings, words: Sequence[str], template: MediaTemplate, folder: Path) -> Path:
    """The merged model in `folder`, with training's settings where the converter reads them."""
    if member.adapter:
        print("Merging.", flush=True)
        given = ["--adapters", member.adapter, "--model", member.weights, "--merge_lora", "true", *words]
        tools.run("Merging", [*PYTHON_MODULE, "swift_ext", "export", *given, "--output_dir", str(folder)])
    else:
        folder.mkdir()
        for path in filter(Path.is_file, Path(template.model_info.model_dir).iterdir()):
            if path.suffix in (".safetensors", ".bin"):
                (folder / path.name).symlink_to(path.resolve())
            elif path.suffix in (".json", ".jinja", ".txt", ".model"):
                shutil.copyfile(path, folder / path.name)
        complete(str(folder), template.processor)
    # The converter would take the card's words for the model's name.
    (folder / "README.md").unlink(missing_ok=True)
    if keys := template.preparer.on_llama_cpp().processor:
        plain, nested = folder / "preprocessor_config.json", folder / "processor_config.json"
        write_json(plain, {**optional_json(plain), **keys})
        if "image_processor" in (stored := optional_json(nested)):
            write_json(nested, {**stored, "image_processor": {**stored["image_processor"], **keys}})
    return folder


def _chat_template(template: MediaTemplate, model: Path) -> str:
    """The export's own, unless that needs a message's parts, which llama.cpp has joined into one text."""
    published = PublishedTemplate.of(model)
    if template.family.spaces_turns or published is None:
        return chat_template(template.family, template.template_meta.default_system, {"image": MEDIA_MARKER})
    return published.source


def _how_to_serve(folder: Path, template: MediaTemplate, member: CheckpointSettings) -> str:
    model, projector, jinja, ollama = (
        as_argument(folder / name) for name in (MODEL, PROJECTOR, CHAT_TEMPLATE, MODELFILE)
    )
    server = ["llama-server", "--model", model, "--mmproj", projector, "--jinja", "--chat-template-file", jinja]
    server += [*template.preparer.on_llama_cpp().flags, "--host", "127.0.0.1", "--port", "8080"]
    if template.chat_format.has_switch:
        server += ["--reasoning", "on" if template.enable_thinking else "off"]
    trained = ["--adapters" if member.adapter else "--model", as_argument(member.trained_in)]
    score = ["swift-ext", "score", *trained, "--endpoint", "http://127.0.0.1:8080/v1", "--dataset", "val.jsonl"]
    steps = {"To serve it:": server, "To measure whether that serves what was trained:": score}
    if (folder / MODELFILE).exists():
        steps["For Ollama, which takes no image limits:"] = ["ollama", "create", "tuned", "--file", ollama]
    return "\n\n".join(f"{purpose}\n\n    {shlex.join(words)}" for purpose, words in steps.items())
