"""Safe defaults for every job that loads the plugin, whatever its model.

No code runs that only a checkpoint asks for, no secret is stored, no hub is asked unbidden, and no server is open to
other machines by accident.
"""

from __future__ import annotations

import ipaddress
import json
import logging
import os
from collections.abc import Callable
from pathlib import Path

from swift.arguments import BaseArguments, DeployArguments, InferArguments, SftArguments
from swift.pipelines.infer.deploy import SwiftDeploy
from swift.utils import is_master, safe_snapshot_download

from swift_ext import redaction
from swift_ext.bridge.given import given_words, was_given
from swift_ext.errors import SetupError
from swift_ext.families.registry import MODEL_TYPES
from swift_ext.json_files import optional_json
from swift_ext.launch import is_our_plugin
from swift_ext.outputs import whole_file
from swift_ext.settings import Settings

logger = logging.getLogger("swift_ext")

_models_named_in_python: set[str] = set()


def restore_without_plugins(original: Callable[[BaseArguments], None], args: BaseArguments) -> None:
    """Take a checkpoint's arguments, but not the Python files that they name.

    A command line has passed this point before it imports the plugin. It names a plugin, and so restores none.
    """
    plugins = getattr(args, "external_plugins", None)
    if model := getattr(args, "model", None):
        _models_named_in_python.add(model)
    original(args)
    args.external_plugins = plugins


def make_safe(original: Callable[[BaseArguments], None], args: BaseArguments) -> None:
    """The first step after ms-swift has imported the plugin. The model has not been opened yet."""
    original(args)
    redaction.remember(vars(args))
    redaction.remember(os.environ)
    if args.hub_token and args.hub_token.startswith("hf_") and not args.use_hf:
        raise SetupError("--hub_token is a Hugging Face token, and would be sent to ModelScope. Add --use_hf true.")
    if args.ckpt_dir and args.load_args:
        _name_unloaded_plugins(args)
        _refuse_unnamed_code(args)
        _refuse_unnamed_files(args)
    if isinstance(args, SftArguments):
        _make_training_private(args)
    if isinstance(args, DeployArguments):
        _choose_host(args)


def _name_unloaded_plugins(args: BaseArguments) -> None:
    loaded = {Path(plugin).name for plugin in args.external_plugins}
    for folder in dict.fromkeys([args.ckpt_dir, *args.adapters, *getattr(args, "adapter_mapping", {}).values()]):
        saved = optional_json(Path(folder, "args.json")).get("external_plugins") or []
        plugins = [saved] if isinstance(saved, str) else map(str, saved)
        wanted = [plugin for plugin in plugins if not is_our_plugin(plugin) and Path(plugin).name not in loaded]
        if wanted:
            logger.warning(
                "%s was trained with plugins that are not loaded: %s. A plugin is a program, so only those that you "
                "give are run. If the model needs them and you trust them, give them with --external_plugins.",
                folder,
                ", ".join(wanted),
            )


def _refuse_unnamed_code(args: BaseArguments) -> None:
    """ms-swift runs the code that comes with a model of its own types. The user must have chosen such a model."""
    model = args.model
    named = model in _models_named_in_python or _is_typed(args, "model")
    if not model or named or args.model_type in MODEL_TYPES:
        return
    folder = Path(
        safe_snapshot_download(
            model, args.model_revision, download_model=False, use_hf=args.use_hf, hub_token=args.hub_token
        )
    )
    # An `auto_map` may also point into another repository.
    if any(folder.rglob("*.py")) or any("auto_map" in optional_json(path) for path in folder.glob("*config.json")):
        raise SetupError(
            f"{args.ckpt_dir} names the base model {model}, which comes with code that ms-swift would run. "
            "If you trust that model, name it yourself with --model."
        )


def _refuse_unnamed_files(args: BaseArguments) -> None:
    """ms-swift reads a system prompt that ends in .txt from that file. Training saves the text, never the name."""
    saved = optional_json(Path(args.ckpt_dir, "args.json")).get("system")
    if args.system and args.system == saved and saved.endswith(".txt") and not _is_typed(args, "system"):
        raise SetupError(f"{args.ckpt_dir} would have {saved} read as its system prompt. Give --system yourself.")


def _make_training_private(args: SftArguments) -> None:
    # By default the trainer would describe the model to ModelScope, whichever hub it came from.
    args.check_model = args.check_model and _is_typed(args, "check_model")
    if args.hub_token:
        # The arguments are pickled into every checkpoint. Each hub's client also reads a variable.
        os.environ["HF_TOKEN" if args.use_hf else "MODELSCOPE_API_TOKEN"] = args.hub_token
        args.hub_token = None


def _choose_host(args: DeployArguments) -> None:
    if args.host == DeployArguments.host and not _is_typed(args, "host"):
        args.host = "127.0.0.1"
        logger.info("Only this machine can reach the server. For others, give --host and --api_key.")
    if not _is_loopback(args.host) and not args.api_key and not Settings.read().serves_without_key:
        raise SetupError(
            f"With --host {args.host}, anyone who can reach this machine could use the server. Give a key with "
            "--api_key. If a gateway or a firewall keeps strangers out, set SWIFT_EXT_NO_API_KEY=1 instead."
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_typed(args: BaseArguments, flag: str) -> bool:
    """Whether the flag stands on a command line or in its config, which a value that equals the default cannot tell."""
    return given_words() is not None and was_given(args, flag)


def save_without_secrets(original: Callable[..., None], args: BaseArguments, output_dir: str | None = None) -> None:
    """Write args.json and the copy of the config, which go to the hub with the model, and hide the secrets in them."""
    original(args, output_dir)
    if not is_master():
        return
    for name in "args.json", Path(os.environ.get("SWIFT_CONFIG_FILE", "")).name:
        path = Path(output_dir or args.output_dir, name)
        if path.is_file():
            # A config may be in any encoding that YAML allows.
            text = path.read_bytes().decode(json.detect_encoding(path.read_bytes()))
            with whole_file(path) as partial:
                partial.write_text(redaction.hide_secrets(text), encoding="utf-8")


def results_outside_model(original: Callable[[InferArguments, str], str], args: InferArguments, kind: str) -> str:
    """The default `--result_path`, under `result/`. ms-swift's is in the model's folder, which may be published."""
    for folder in (args.model_dir, *args.adapters):
        if Path("result", args.model_suffix).resolve().is_relative_to(Path(folder).resolve()):
            raise SetupError(
                f"The replies would be saved inside {folder}, and be shared with the model. Give --result_path FILE."
            )
    checkpoint, args.ckpt_dir = args.ckpt_dir, None
    try:
        return original(args, kind)
    finally:
        args.ckpt_dir = checkpoint


def serve_no_files_unasked(original: Callable[[SwiftDeploy], None], server: SwiftDeploy) -> None:
    """Let clients name no local file unless the operator lists folders. To ms-swift, no list means every file."""
    if not Settings.read().text("SWIFT_MEDIA_ALLOWED_DIRS"):
        os.environ["SWIFT_MEDIA_ALLOWED_DIRS"] = ","
    original(server)
