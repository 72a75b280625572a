"""A plugin for the server under test. It writes down how many tokens each call of the decoder computes."""

import os
from functools import wraps

from swift_ext.modeling.model import GenerativeModel

ENDLESS = int(os.environ["SPY_ENDLESS"])
NEWLINE = 198
decode, generate = GenerativeModel.decode, GenerativeModel.generate


def counted(self, embeds, *arguments, **keywords):
    with open(os.environ["SPY_FILE"], "a") as file:
        print(embeds.shape[1], file=file)
    return decode(self, embeds, *arguments, **keywords)


@wraps(generate)
def endless_on_request(self, *arguments, generation_config, **keywords):
    if generation_config.max_new_tokens == ENDLESS:
        generation_config.sequence_bias = [[[NEWLINE], 100.0]]
    return generate(self, *arguments, generation_config=generation_config, **keywords)


GenerativeModel.decode, GenerativeModel.generate = counted, endless_on_request
