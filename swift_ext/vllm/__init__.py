"""The vLLM plugin: swift_ext's preparers and vision encoders in front of vLLM's own decoders.

vLLM calls `register` in each of its processes, whatever model it serves. So this module imports nothing, and the
rest is loaded only for a checkpoint that the plugin serves. `support`, `prepared` and `chat_template` need no vLLM.
"""

import logging

TESTED_VERSION = "0.36.0"
"""The classes that the plugin derives from change with every release of vLLM."""
CONFIG_FORMAT = "swift_ext"
"""The value of vLLM's `--config-format` that asks for the plugin."""


def untested_version() -> str | None:
    """The installed vLLM's version, if it is not the one that the plugin is for."""
    from vllm import __version__

    return None if __version__.partition("+")[0] == TESTED_VERSION else __version__


def register() -> None:
    """The entry point in the group `vllm.general_plugins`."""
    try:
        from swift_ext.vllm.registration import register_all

        register_all()
    except Exception as error:
        if not (version := untested_version()):
            raise
        # Other models must still be served.
        logging.getLogger("swift_ext").warning(
            "swift_ext's plugin is off: it does not load in vLLM %s (%s). To use it, install vllm==%s.",
            version,
            error,
            TESTED_VERSION,
        )
